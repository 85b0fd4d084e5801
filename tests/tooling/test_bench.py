"""The benchmark checks its contenders, reports them, and can take its GPU path."""

import functools
import json
import socket
import sys
import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import __main__ as bench
from bench import cases, layer, measure, plots, report, rivals, runner, stack, targets, timing
from fused_rope import fused_rope
from fused_rope._core import native
from tests.support import cuda_stand_in
from tests.support.cuda_stand_in import GPU
from tools.gpu_check import job, outcomes

pytestmark = pytest.mark.slow

FAST = {name: rivals.RIVALS[name] for name in ("fused_rope", "reference", "eager", "onnxruntime")}


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-5)


@pytest.mark.parametrize("shape", cases.SHAPES)
def test_every_contender_gives_the_right_answer(shape):
    modes = ["out"] if shape in cases.CPU_SHAPES else cases.MODES
    every = [cases.Case(shape, mode, "bfloat16", 8) for mode in modes]
    for case in (c for c in every if c.is_possible() and not c.is_compiled):
        result = measure.measure(case, "cpu", FAST, 3)
        assert not result.failures and {"fused_rope", "eager", "copy_", "clone"} <= set(result.wall)


@pytest.mark.parametrize("shape", ["complex", "qwen-image", "wan-patched"])
def test_the_strided_tables_are_as_models_pass_them(shape):
    keywords = cases.Problem(cases.Case(shape, "forward", "bfloat16", 8), "cpu").keywords
    assert keywords["cos"].stride(-1) == keywords["sin"].stride(-1) == 2


def test_packed_sequences_restart_their_positions():
    """At the other tests' few tokens, each sequence has only one."""
    result = measure.measure(cases.Case("packed", "forward", "bfloat16", 200), "cpu", FAST, 3)
    assert not result.failures and "eager" in result.wall


@pytest.mark.parametrize("shape", ["qwen3", "minimax"])
def test_ligers_norm_is_given_rows_as_long_as_its_weight(shape, monkeypatch):
    """Liger needs a GPU, so functions with its signatures take its place."""
    functions = types.SimpleNamespace(
        liger_rms_norm=lambda x, weight, eps: torch.rms_norm(x, x.shape[-1:], weight, eps),
        liger_rotary_pos_emb=lambda q, k, cos, sin: fused_rope(
            q, k, cos=cos, sin=sin, layout="bhsd"
        ),
    )
    for name in ("functional", "rope"):
        monkeypatch.setitem(sys.modules, f"liger_kernel.transformers.{name}", functions)
    case = cases.Case(shape, "train", "bfloat16", 8)
    result = measure.measure(case, "cpu", {"liger": rivals.RIVALS["liger"]}, 3)
    assert not result.failures and "liger" in result.wall


HUB_KERNEL = """
import types, torch
from fused_rope import fused_rope

class Layer(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return fused_rope(q, k, cos=cos, sin=sin, layout="bhsd")

layers = types.SimpleNamespace(apply_rotary_transformers=Layer)
"""


@pytest.fixture
def lookups(tmp_path, monkeypatch):
    """The hosts that were looked up, on a machine with no network and nothing from the Hub."""
    hosts = []

    def look_up(host, *arguments, **keywords):
        hosts.append(host)
        raise RuntimeError("there is no network")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield hosts
    rivals.hub_layer.cache_clear()


def test_the_hubs_kernel_is_left_out_without_asking_the_network(lookups, capsys):
    assert not rivals.RIVALS["hub"].is_installed()
    assert lookups == [] and "local cache" in capsys.readouterr().out


def test_the_hubs_kernel_is_timed_where_it_is_installed(lookups, tmp_path, monkeypatch):
    """The real `kernels` loads a folder that has the interface of the Hub's, in Python alone."""
    metadata = {"name": "rotary", "id": "_rotary_for_a_test", "version": 2, "license": "MIT"}
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata))
    (tmp_path / "__init__.py").write_text(HUB_KERNEL)
    monkeypatch.setenv("LOCAL_KERNELS", f"kernels-community/rotary={tmp_path}")
    chosen = {"hub": rivals.RIVALS["hub"]}
    assert chosen["hub"].is_installed() and lookups == []
    for shape, mode in (("hf", "forward"), ("thd", "train")):
        result = measure.measure(cases.Case(shape, mode, "bfloat16", 8), "cpu", chosen, 3)
        assert not result.failures and "hub" in result.wall


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch.compile is given. They run as they are, since Inductor is slow."""
    seen = []

    def backend(graph, inputs):
        seen.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return seen


@pytest.mark.parametrize("shape", ["llama", "qwen3", "cache"])
def test_the_compiled_mode_compiles_each_side_once(shape, graphs):
    case = cases.Case(shape, "compiled", "bfloat16", 8)
    result = measure.measure(case, "cpu", FAST | {"compile": rivals.RIVALS["compile"]}, 3)
    assert not result.failures and set(result.wall) == {"fused_rope", "compile", "copy_", "clone"}
    assert len(graphs) == 2 and "fused_rope" not in graphs[1]


@pytest.mark.parametrize("shape", ["llama", "cache"])
def test_the_stack_makes_the_call_once_for_each_layer(shape, graphs, monkeypatch):
    monkeypatch.setattr(stack, "LAYERS", 2)
    case = cases.Case(shape, "stack-inplace" if shape == "llama" else "stack", "bfloat16", 1)
    result = measure.measure(case, "cpu", FAST | {"compile": rivals.RIVALS["compile"]}, 3)
    assert not result.failures and set(result.wall) == {"fused_rope", "compile"}
    assert graphs[0].count("ops.fused_rope.rope_") == 2


def test_the_compiled_modes_are_filters_whose_every_case_has_a_target():
    modes = ["compiled", *cases.STACK_MODES]
    todo = bench.chosen_cases(bench.parse(["--device", "cpu", "--mode", *modes]))
    times = {"fused_rope": timing.Timing(10, 0), "compile": timing.Timing(15, 0)}
    verdicts = targets.verdicts([measure.Result(case, 1, 1, times) for case in todo], "cpu")
    # Half as fast again is enough for a short call, and not for a long one.
    assert {v.case: v.met for v in verdicts} == {str(case): case.tokens <= 64 for case in todo}
    assert {case.mode for case in todo} == set(modes)


def test_a_wrong_rival_is_reported_and_not_timed():
    idle = rivals.Rival(lambda p: rivals.Entry(lambda q, k: (q, k)))
    result = measure.measure(cases.Case("llama", "forward", "float32", 1), "cpu", {"idle": idle}, 3)
    assert "off by" in result.failures["idle"] and "idle" not in result.wall


@pytest.mark.parametrize("mode", ["forward", "inplace"])
def test_fused_rope_allocates_nothing_but_its_outputs(mode):
    for dtype in ("float32", "bfloat16"):
        result = measure.measure(cases.Case("llama", mode, dtype, 64), "cpu", FAST, 3)
        assert result.peak_bytes["fused_rope"] == (
            result.copy_bytes // 2 if mode == "forward" else 0
        )
        assert result.peak_bytes["eager"] > result.copy_bytes // 2


def test_the_command_writes_json_and_plots(tmp_path, capsys):
    filters = ["--shape", "llama", "--mode", "forward", "--tokens", "1", "8", "--rivals", "eager"]
    assert bench.main([*filters, "--device", "cpu", "--rounds", "3", "--out", str(tmp_path)]) == 0
    content = json.loads((tmp_path / "bench-cpu.json").read_text())
    assert len(content["results"]) == 4 and len(content["targets"]) == 4
    assert all((tmp_path / f"{name}-cpu.png").stat().st_size for name in ("bench", "headline"))
    assert "of 4 targets met" in capsys.readouterr().out


def test_a_resumed_run_keeps_its_results_and_times_only_the_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plots, "draw", lambda *arguments: None)
    command = "--device cpu --shape llama --mode forward --dtype float32 --rivals --rounds 3"
    arguments, saved = [*command.split(), "--resume", "--out", str(tmp_path), "--tokens"], []
    for tokens in (["1"], ["1", "2"]):
        assert bench.main([*arguments, *tokens]) == 0
        saved.append(json.loads((tmp_path / "bench-cpu.json").read_text()))
    assert capsys.readouterr().out.count("llama forward float32 1 tokens") == 1
    assert saved[1]["results"][:-1] == saved[0]["results"] and not saved[1]["not_run"]
    assert saved[1]["targets"] == saved[0]["targets"] != []
    monkeypatch.setattr(report, "hardware", lambda device: "another machine")
    with pytest.raises(SystemExit, match="cannot resume"):
        bench.main([*arguments, "3"])


def test_targets_are_judged_the_right_way_round():
    times = {"fused_rope": 10, "copy_": 4, "clone": 5, "eager": 100}
    result = measure.Result(cases.Case("llama", "forward", "float32", 1), 1, 1)
    result.wall = {name: timing.Timing(value, 0) for name, value in times.items()}
    assert [(v.value, v.met) for v in targets.verdicts([result], "cpu")] == [(2, False), (10, True)]


def test_the_targets_for_avx512_apply_only_with_it():
    def verdicts(shape, tokens, instruction_set):
        times = {"fused_rope": timing.Timing(15, 0), "copy_": timing.Timing(10, 0)}
        case = cases.Case(shape, "out", "bfloat16", tokens)
        result = measure.Result(case, 1, 1, times, instruction_set=instruction_set)
        return [v.met for v in targets.verdicts([result], "cpu")]

    assert verdicts("llama", 512, "avx512_bf16") == [False]
    assert verdicts("llama", 512, "avx2") == verdicts("llama", 64, "avx512_bf16") == [True]
    assert verdicts("d72", 512, "avx512_bf16") == verdicts("qwen3", 512, "avx512_bf16") == [True]
    assert verdicts("d72", 512, "avx2") == verdicts("qwen3", 4096, "avx512_bf16") == []


def test_avx2_is_timed_beside_avx512_and_then_given_up(monkeypatch):
    real, selected, used = native.kernels, ["avx512"], set()

    class Kernels:
        instruction_sets = staticmethod(lambda: ["avx512", "avx2"])
        select_instruction_set = staticmethod(selected.append)

        def __getattr__(self, name):
            used.add((name, selected[-1]))
            return getattr(real, name)

    monkeypatch.setattr(native, "kernels", Kernels())
    chosen = {"fused_rope": FAST["fused_rope"]}
    result = measure.measure(cases.Case("cache-float8", "forward", "bfloat16", 2), "cpu", chosen, 3)
    assert {("rope_to_cache", "avx512"), ("rope_to_cache", "avx2")} <= used
    assert selected[-1] == "avx512"
    measures = [v.measure for v in targets.verdicts([result], "cpu")]
    assert measures == ["wall time / plain case", "avx2 / avx2 plain"]


def test_a_layer_is_timed_with_our_rope_with_inductors_and_with_none(graphs, monkeypatch):
    monkeypatch.setattr(layer, "WIDTH", 32)
    chosen = FAST | {"compile": rivals.RIVALS["compile"]}
    for shape, mode in (("llama", "layer"), ("qwen3", "layer-train")):
        result = measure.measure(cases.Case(shape, mode, "bfloat16", 8), "cpu", chosen, 3)
        assert not result.failures and set(result.wall) == {"fused_rope", "compile", "no rope"}
        assert "added to the layer: fused_rope" in report.table(result)
    assert len(graphs) == 6 and all("scaled_dot_product_attention" in code for code in graphs)


@pytest.mark.parametrize(("mode", "tokens"), [("layer", 1), ("layer-train", 8)])
def test_a_layer_that_does_not_rotate_is_caught(mode, tokens, monkeypatch):
    monkeypatch.setattr(layer, "WIDTH", 32)
    idle = rivals.Rival(lambda p: rivals.Entry(p.surround(lambda q, k: (q, k))), compiles=True)
    monkeypatch.setattr(measure, "bare_layer", lambda p, rotation: {})
    result = measure.measure(cases.Case("llama", mode, "float32", tokens), "cpu", {"idle": idle}, 3)
    assert "off by" in result.failures["idle"]


def test_a_float8_cache_is_credited_with_half_the_stores():
    wide, narrow = (
        cases.Problem(cases.Case(shape, "forward", "bfloat16", 4), "cpu")
        for shape in ("cache", "cache-float8")
    )
    k, cache = narrow.inputs()[1], narrow.extras()[3]
    assert cache.element_size() == 1 and wide.bytes_moved() - narrow.bytes_moved() == 2 * k.numel()


def test_mla_is_credited_with_its_wide_latent():
    p = cases.Problem(cases.Case("decode-mla", "forward", "bfloat16", 4), "cpu")
    q_k_and_v = sum(x.nbytes for x in (*p.inputs(), p.extras()[0]))
    assert p.extras()[0].shape == (4, 1, 512) and p.bytes_moved() == 2 * q_k_and_v + p.table_bytes


def test_a_gpu_run_starts_with_the_headlines_and_has_a_target_for_every_case():
    options = bench.parse(["--device", "cpu", "--quick"])
    options.device = "cuda"
    todo = bench.chosen_cases(options)
    first, rest = todo[: len(cases.HEADLINES)], todo[len(cases.HEADLINES) :]
    assert tuple((c.shape, c.mode, c.tokens) for c in first) == cases.HEADLINES
    kinds = [c.mode if c.is_compiled else cases.SHAPES[c.shape].operation for c in rest]
    assert list(dict.fromkeys(kinds)) == [
        *(
            "norm_rope",
            "rope_to_cache",
            "rope",
            "layer",
            "layer-train",
            "compiled",
            *cases.STACK_MODES,
        )
    ]
    names = [*rivals.RIVALS, "copy_", "one element", "plain case"]
    times = dict.fromkeys(names, timing.Timing(1, 0))
    for case in todo:
        assert targets.verdicts([measure.Result(case, 1, 1, times, times)], "cuda"), case


def test_cases_that_fail_or_do_not_run_are_named_and_stop_no_other(tmp_path, monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=lambda: 0)

    def troubled(case, *arguments):
        if case.tokens == 2:
            raise torch.OutOfMemoryError
        if case.tokens == 3:
            raise ValueError("its output is off")
        if case.tokens == 4:
            clock.monotonic = lambda: 100
        return measure.measure(case, *arguments)

    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(bench, "measure", troubled)
    monkeypatch.setattr(plots, "draw", lambda *arguments: None)
    absent = rivals.Rival(rivals.eager, package="a_missing_package")
    monkeypatch.setitem(rivals.RIVALS, "absent", absent)
    command = "--device cpu --shape llama --mode forward --dtype float32 --tokens 2 3 4 5"
    arguments = [*command.split(), "--rivals", "absent", "--seconds", "9", "--out", str(tmp_path)]
    assert bench.main(arguments) == 1
    assert "not run, out of time: llama forward float32 5" in capsys.readouterr().out
    outcome = outcomes.of_bench(job.Ending(0, ""), tmp_path / "bench-cpu.json")
    assert outcome.headline.startswith("1 cases timed, 1 failed, 2 not run")
    assert outcome.notes[0].startswith("llama forward float32 4, in us: fused_rope ")
    assert outcome.notes[1:] == [
        "FAILED, ValueError: its output is off: llama forward float32 3",
        "not run, out of memory: llama forward float32 2",
        "not run, out of time: llama forward float32 5",
        "rivals not installed: absent",
    ]


@pytest.mark.parametrize(("memcpy", "kernel"), [(8, 10), (10, 8)])
def test_the_yardstick_is_the_faster_copy(memcpy, kernel):
    times = {"fused_rope": 10, "copy_": memcpy, "elementwise": kernel}
    result = measure.Result(cases.Case("llama", "forward", "bfloat16", 16_384), 100, 100)
    result.wall = result.replay = {name: timing.Timing(t, 0) for name, t in times.items()}
    assert [v.value for v in targets.verdicts([result], "cuda")] == [0.8]
    assert "80%" in report.table(result).splitlines()[1]


def test_the_gpu_path_with_a_stand_in_for_torch_cuda(monkeypatch):
    """A rehearsal of the bookkeeping. The tensors are on the CPU, and the times mean nothing."""
    cuda_stand_in.install(monkeypatch)
    chosen = {name: FAST[name] for name in ("fused_rope", "eager")}
    todo = [("llama", "inplace"), ("llama", "backward"), ("qwen3", "train"), ("cache", "forward")]
    todo += [("minimax", "forward"), ("minimax", "backward")]
    results = [measure.measure(cases.Case(*case, "bfloat16", 1), GPU, chosen, 3) for case in todo]
    assert all(set(r.replay) == set(r.wall) and "replay us" in report.table(r) for r in results)
    assert [v.limit for v in targets.verdicts(results, "cuda")] == [1.25, 1.5, 1.5]
    for result in results:
        result.case = cases.Case(result.case.shape, result.case.mode, "bfloat16", 16_384)
    shares = [v.limit for v in targets.verdicts(results, "cuda") if "bandwidth" in v.measure]
    assert shares == [0.98, 0.98, 0.8, 0.95, 0.8]


class Writes(TorchDispatchMode):
    """Notes the address of each result, and holds none."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.addresses.append(result.data_ptr())
        return result


def test_on_a_gpu_no_two_calls_of_a_yardstick_write_to_the_same_memory(monkeypatch):
    cuda_stand_in.install(monkeypatch)
    p = cases.Problem(cases.Case("llama", "forward", "bfloat16", 1), GPU)
    rotation = measure.rotation_for(p)
    yardsticks = measure.comparisons(p, rotation)
    assert set(yardsticks) == {"copy_", "elementwise", "clone", "one element"}
    for name, calls in yardsticks.items():
        with Writes() as writes:
            timing.graph_replay(calls, lambda: None)
        assert len(set(writes.addresses)) == len(writes.addresses) >= len(rotation) > 1, name


def test_the_wall_clock_holds_each_output_for_a_whole_rotation():
    alive, others = weakref.WeakSet(), []

    def call():
        others.append(len(alive))
        alive.add(output := torch.empty(1))
        return output

    timing.wall_clock([call] * 5, "cpu")
    assert others[:5] == [0, 1, 2, 3, 4]
    others.clear()
    timing.wall_clock([call], "cpu")
    assert set(others) == {0}
