"""`RotaryEmbedding` has no history, no maximum length and no state."""

import copy
import pickle

import pytest
import torch
from parameterized import parameterized
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fused_rope import RotaryEmbedding, fused_rope, reference
from fused_rope._embedding import constant as _constant
from fused_rope._embedding.constant import Constant
from tests.support import randn, tensor

SCALINGS = {
    "yarn": {"rope_type": "yarn", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "longrope": {
        "rope_type": "longrope",
        "factor": 4.0,
        "short_factor": [1.5] * 8,
        "long_factor": [4.0] * 8,
    },
    "mrope": {"mrope_section": [2, 3, 3]},
}
TRAINED = 24


def make(name, **arguments):
    return RotaryEmbedding(16, scaling=SCALINGS[name], max_position_embeddings=TRAINED, **arguments)


def inputs(name, tokens=33, device="cpu"):
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(2, tokens, 3, 16, generator=generator)
    shape = (3, 2, tokens) if name == "mrope" else (2, tokens)
    return x.to(device), torch.randint(tokens, shape, generator=generator).to(device)


def at(rope, x, positions):
    return rope(x, positions=positions, seq_len=positions.max() + 1)


def test_a_call_is_the_function_with_the_modules_frequencies():
    settings = {"rotary_dim": 8, "rotary_start": 4, "interleaved": True, "layout": "thd"}
    call = {"cu_seqlens": torch.tensor([0, 2, 6]), "offset": torch.tensor([3, 50])}
    rope, q, v = make("yarn", **settings), torch.randn(7, 4, 16), torch.randn(7, 2, 16)
    inv_freq, factor = rope.frequencies()
    expected = fused_rope(
        q, None, v, inv_freq=inv_freq, attention_factor=factor, **settings, **call
    )
    torch.testing.assert_close(rope(q, None, v, **call), expected, rtol=0, atol=0)
    assert rope(q, inplace=True, **call) is q
    assert torch.equal(q, expected[0])


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("name", SCALINGS)
def test_the_fused_methods_rotate_as_a_call_does(name, across):
    rope, (q, positions) = make(name, interleaved=True, layout="bhsd"), inputs(name)
    q, k = q.transpose(1, 2), torch.randn(2, 1, 33, 16)
    weights = [torch.randn(16 * (heads if across else 1)) for heads in (3, 1)]
    norm = {"eps": 0.1, "weight_offset": 1.0, "across_heads": across}
    call = {"positions": positions + 0.5 if across else positions, "offset": 2, "seq_len": 99}
    wanted = rope(*reference.norm_rope(q, k, *weights, rotary_dim=0, layout="bhsd", **norm), **call)
    torch.testing.assert_close(rope.norm_rope(q, k, *weights, **norm, **call), wanted)
    out = [torch.empty_like(x) for x in (q, k)]
    rope.norm_rope(q, k, *weights, out=out, **norm, **call)
    torch.testing.assert_close(tuple(out), wanted)

    caches, slots = torch.zeros(2, 2, 33, 1, 16), torch.arange(66).view(2, 33)
    norm |= {"q_weight": weights[0], "k_weight": weights[1]}
    new_q = rope.rope_to_cache(q, k, k, *caches, slots, **norm, **call)
    torch.testing.assert_close((new_q, *caches.transpose(2, 3)), (*wanted, k))


def test_the_settings_can_be_read_and_not_set():
    settings = {"base": 50.0, "rotary_dim": 8, "rotary_start": 4, "interleaved": True}
    settings |= {"head_dim": 16, "layout": "thd"}
    rope = RotaryEmbedding(**settings)
    for name, value in settings.items():
        with pytest.raises(AttributeError):
            setattr(rope, name, None)
        assert getattr(rope, name) == value


@parameterized.expand(SCALINGS)
def test_tables_give_the_same_rotation_as_a_call(name):
    rope, (x, positions) = make(name), inputs(name)
    cos, sin = rope.tables(positions, seq_len=positions.max() + 1)
    assert (cos.shape, cos.dtype) == ((2, 33, 8), torch.float32)
    torch.testing.assert_close(fused_rope(x, cos=cos, sin=sin), at(rope, x, positions))
    assert rope.tables(positions, dtype=torch.bfloat16, seq_len=1)[1].dtype == torch.bfloat16


def test_fractional_positions_may_have_a_fractional_length():
    rope, positions = make("dynamic"), torch.tensor([0.5, 40.5])
    base = 1e4 * (2 * 41.5 / TRAINED - 1) ** (16 / 14)
    angles = positions[:, None] * base ** -(torch.arange(8).double() / 8)
    tables = rope.tables(positions, dtype=torch.float64, seq_len=positions.max() + 1)
    torch.testing.assert_close(tables, (angles.cos(), angles.sin()))


def test_a_call_writes_to_out():
    rope, (q, positions) = make("yarn"), inputs("yarn")
    k, out = q[:, :, :1] + 1, torch.full((2, 4, 33, 16), torch.nan).transpose(1, 2)
    parts = out.split([3, 1], 2)
    results = rope(q, k, positions=positions, out=parts)
    assert all(result is part for result, part in zip(results, parts, strict=True))
    assert torch.equal(out, torch.cat(rope(q, k, positions=positions), 2))
    with pytest.raises(ValueError, match="out was given with inplace"):
        rope(q, out=parts[0], inplace=True)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd"])
@pytest.mark.parametrize("name", SCALINGS)
def test_whole_numbers_in_floating_point_are_the_same_positions(name, layout):
    rope, (x, positions) = make(name, layout=layout), inputs(name)
    offset = torch.tensor([10**7, 3])  # the sum must not be rounded to the positions' dtype
    if layout == "thd":
        x, positions, offset = x[0], positions[:, :1] if name == "mrope" else positions[0], 10**7
    else:
        x = x.permute(["bshd".index(axis) for axis in layout])
    calls = [
        lambda **call: rope(x, x + 1, **call),
        lambda **call: rope(x, out=torch.full_like(x, torch.nan), **call),
        lambda **call: rope.norm_rope(x, x + 1, None, None, **call),
    ]
    for call in calls:
        results = [
            call(positions=p, offset=offset, seq_len=99) for p in (positions.half(), positions)
        ]
        torch.testing.assert_close(*results)


def test_fractional_positions_rotate_by_their_angles_and_have_a_gradient():
    rope, x = RotaryEmbedding(2), torch.tensor([1.0, 0.0]).double().expand(1, 2, 1, 2)
    positions = torch.tensor([0.25, -1e6 - 0.5], dtype=torch.float64, requires_grad=True)
    y = rope(x, positions=positions, offset=1)[0, :, 0]
    torch.testing.assert_close(y, torch.stack(((positions + 1).cos(), (positions + 1).sin()), -1))
    torch.testing.assert_close(torch.autograd.grad(y[:, 1].sum(), positions)[0], y[:, 0])


def test_fractional_positions_follow_the_rules_of_whole_ones():
    x = torch.randn(2, 5, 3, 16)
    with pytest.raises(ValueError, match=r"positions has shape \[2, 1\]"):
        make("yarn")(x, positions=torch.ones(2, 1))
    with pytest.raises(ValueError, match="seq_len was left out"):
        make("dynamic")(x, positions=torch.ones(5))
    with pytest.raises(ValueError, match="layout was left out"):
        make("yarn")(x.transpose(1, 2), positions=torch.ones(3))


def second_pair(rope, position):
    probe = tensor([[[[0.0, 1.0] + [0.0] * 126]]])
    return rope(probe, offset=position).flatten()[[1, 65]].tolist()


@pytest.mark.usefixtures("backend")
def test_angles_keep_their_precision():
    assert second_pair(RotaryEmbedding(128), 131_071) == pytest.approx([-0.9783, -0.2073], abs=5e-5)


@pytest.mark.usefixtures("backend")
def test_a_cast_does_not_round_the_frequencies():
    rope = RotaryEmbedding(128).to(torch.bfloat16)
    assert second_pair(rope, 4095)[0] == pytest.approx(-0.7424, abs=5e-5)


@pytest.mark.usefixtures("backend")
def test_autocast_does_not_round_positions():
    rope, positions = RotaryEmbedding(2), tensor([65_536, 65_537])
    with torch.autocast(positions.device.type, dtype=torch.bfloat16):
        rotated = rope(tensor([1.0, 0.0]).expand(1, 2, 1, 2), positions=positions)
        cos = rope.tables(positions)[0]
    for actual in (rotated[..., 0], cos):
        assert actual.flatten().tolist() == pytest.approx([-0.7218, -0.9724], abs=5e-5)


@pytest.mark.usefixtures("backend")
def test_a_long_call_does_not_change_later_short_ones():
    rope = RotaryEmbedding(16, scaling=SCALINGS["dynamic"], max_position_embeddings=2048)
    x = randn(1, 8192, 1, 16)
    first, long, third = rope(x[:, :16]), rope(x), rope(x[:, :16])
    assert torch.equal(first, third)
    assert not torch.allclose(first, long[:, :16], atol=1e-2)


def initialised_on_meta(name):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), make(name))
    model.to_empty(device="cpu")
    model.load_state_dict(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict())
    return model[1]


@pytest.mark.usefixtures("backend")
def test_meta_initialisation_leaves_no_garbage():
    x = randn(2, 5, 3, 16)
    assert torch.equal(initialised_on_meta("yarn").to(x.device)(x), make("yarn")(x))


def never_moved_from_meta(name):
    with torch.device("meta"):
        return make(name)


def first_used(context):
    """A module whose first use on the CPU is `context(call, x, positions)`."""

    def prepare(name):
        rope, (x, positions) = never_moved_from_meta(name), inputs(name)
        context(lambda x, positions: at(rope, x, positions), x, positions)
        return rope

    return prepare


def built_while_faking(name):
    with FakeTensorMode():
        return make(name)


def with_frequencies_overwritten(name):
    rope = make(name)
    rope.frequencies(1)[0].zero_()
    return rope


HISTORIES = {
    "casts": lambda name: make(name).half().bfloat16().type(torch.float32),
    "moves": lambda name: make(name).to("meta").to_empty(device="cpu"),
    "initialised_on_meta": initialised_on_meta,
    "never_moved_from_meta": never_moved_from_meta,
    "built_while_faking": built_while_faking,
    "built_in_inference_mode": torch.inference_mode()(make),
    "copied_in_inference_mode": torch.inference_mode()(lambda name: copy.deepcopy(make(name))),
    "pickled": lambda name: pickle.loads(pickle.dumps(make(name))),
    "frequencies_overwritten": with_frequencies_overwritten,
    "used_in_inference_mode": first_used(lambda f, *args: torch.inference_mode()(f)(*args)),
    "used_in_a_transform": first_used(lambda f, *args: torch.func.functionalize(f)(*args)),
    "used_with_fakes": first_used(lambda f, *args: make_fx(f, tracing_mode="fake")(*args)),
}


@parameterized.expand(HISTORIES)
def test_history_changes_no_result(history):
    for name in SCALINGS:
        rope, (x, positions) = HISTORIES[history](name), inputs(name)
        results = []
        for module in (rope, make(name)):
            y = at(module, x.requires_grad_(), positions)
            results.append((y, *torch.autograd.grad(y, x, x), module.frequencies(1)[0]))
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert not rope.state_dict()


@parameterized.expand(
    [
        ("tokens", "bhsd", {}, 30),
        ("offset", "sbhd", {"offset": 9}, 39),
        ("offsets", "bshd", {"offset": torch.tensor([100, 3], dtype=torch.int8)}, 130),
        ("positions", "bshd", {"positions": torch.arange(30).flip(0), "offset": 5}, 35),
        (
            "rows",
            "bshd",
            {"positions": torch.arange(60).view(2, 30), "offset": torch.tensor([40, 1])},
            70,
        ),
        ("int32_limit", "bshd", {"positions": torch.full((30,), 2**31 - 1).int()}, 2**31),
        (
            "packed",
            "thd",
            {"cu_seqlens": torch.tensor([0, 20, 20, 28]), "offset": torch.tensor([9, 500, 40])},
            48,
        ),
    ]
)
def test_only_a_call_that_counts_from_zero_has_a_length_of_its_own(_, layout, call, seq_len):
    x = torch.randn([{"b": 2, "h": 3, "d": 16}.get(axis, 30) for axis in layout]).double()
    rope = make("dynamic", layout=layout)
    expected = fused_rope(x, inv_freq=rope.frequencies(seq_len)[0], layout=layout, **call)
    if call:
        with pytest.raises(
            ValueError, match=f"seq_len was left out of a call with.* {next(iter(call))}"
        ):
            rope(x, **call)
    else:
        assert torch.equal(rope(x), expected)
    assert torch.equal(rope(x, seq_len=torch.tensor(seq_len), **call), expected)
    assert not torch.equal(rope(x, seq_len=seq_len + 1, **call), expected)


def test_a_call_with_no_tokens():
    rope, none = make("dynamic", layout="thd"), torch.zeros(0, dtype=torch.int64)
    x = torch.zeros(0, 2, 16)
    assert rope(x).shape == rope(x, positions=none, seq_len=0).shape == x.shape
    assert rope(x, cu_seqlens=torch.tensor([0]), offset=none, seq_len=0).shape == x.shape
    assert rope.tables(none, seq_len=0)[0].shape == (0, 8)


@parameterized.expand(SCALINGS)
def test_no_value_is_read_on_the_host(name):
    """Reading a value, which is what synchronises, raises on the meta device."""
    x, positions = inputs(name, device="meta")
    rope, offset = make(name), torch.zeros(2).long().to("meta")
    assert rope(x, positions=positions, offset=offset, seq_len=offset[0]).is_meta
    assert rope.tables(positions, seq_len=offset[0])[0].is_meta


@parameterized.expand(["yarn", "mrope"])
def test_a_fixed_recipe_is_one_operator(name):
    rope, (x, positions) = make(name), inputs(name)
    graph = make_fx(lambda x, positions: rope(x, x, positions=positions))(x, positions).graph
    operators = [node.target for node in graph.nodes if hasattr(node.target, "namespace")]
    assert [operator.namespace for operator in operators] == ["fused_rope"]


def test_filling_gives_the_same_bits_as_copying():
    """A GPU gets its frequencies this way."""
    expected = make("yarn").frequencies()[0]
    filled = Constant(expected.tolist(), torch.float64)._filled(torch.device("cpu"))
    assert torch.equal(filled, expected)


@parameterized.expand([*((name, make) for name in SCALINGS), ("longrope", never_moved_from_meta)])
def test_it_compiles_without_a_graph_break_on_both_sides_of_the_trained_length(name, build):
    torch.compiler.reset()
    rope, eager = build(name), make(name)
    compiled = torch.compile(rope, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((17, "default"), (33, "fail_on_recompile")):
        x, positions = inputs(name, tokens)
        call = {} if name == "dynamic" else {"positions": positions, "seq_len": tokens}
        with torch.compiler.set_stance(stance):
            y = compiled(x.requires_grad_(), **call)
        expected = eager(x, **call)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(t, x, x) for t in (y, expected)))


@parameterized.expand([(True, 1), (False, 2)])
def test_an_eager_call_makes_it_compile_again_only_if_it_was_not_moved(moved, compilations):
    """The meta device stands in for a GPU."""
    torch.compiler.reset()
    rope, graphs = make("yarn").to("meta") if moved else make("yarn"), []
    compiled = torch.compile(rope, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    x = inputs("yarn")[0].to("meta")
    for call in (compiled, rope, compiled, rope, compiled):
        assert call(x).shape == x.shape
    assert len(graphs) == compilations


@parameterized.expand([("dynamic", False), ("dynamic", True), ("mrope", False)])
def test_it_exports_for_any_length(name, strict):
    rope, tokens = make(name), torch.export.Dim("tokens")

    class Model(torch.nn.Module):
        def forward(self, x, positions):
            return rope(x), at(rope, x, positions)

    x, positions = inputs(name, 17)
    shapes = ({1: tokens}, {positions.dim() - 1: tokens})
    program = torch.export.export(Model(), (x, positions), dynamic_shapes=shapes, strict=strict)
    torch.testing.assert_close(program.module()(*inputs(name)), Model()(*inputs(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", SCALINGS)
def test_a_gpu_never_waits_and_a_graph_follows_its_positions(name, moved, monkeypatch):
    x, positions = inputs(name, 17, "cuda")
    at(make(name), x, positions)  # loads the kernels
    monkeypatch.setattr(_constant, "_on_gpus", {})  # or the modules would share that one's tensors
    rope, unmoved = make(name).cuda() if moved else make(name), make(name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = at(rope, x, positions)
    positions += 100
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = [at(module, x, positions) for module in (rope, unmoved)]
        graph.replay()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for actual in (y, *eager):
        torch.testing.assert_close(actual.cpu(), at(make(name), x.cpu(), positions.cpu()))


@parameterized.expand(
    [
        ({"seq_len": 2.5}, TypeError, "seq_len is a float"),
        ({"seq_len": -1}, ValueError, "seq_len is -1"),
        ({"seq_len": torch.tensor([5, 6])}, ValueError, r"seq_len has shape \[2\]"),
        ({"seq_len": torch.tensor(5.0)}, TypeError, "seq_len has dtype"),
        ({"positions": [0, 1], "seq_len": 5}, TypeError, "positions is a list"),
        ({"offset": 1.5}, TypeError, "offset is a float"),
        (
            {"positions": torch.zeros(2, 33).long(), "offset": torch.zeros(5).long(), "seq_len": 5},
            ValueError,
            r"offset has shape \[5\]",
        ),
    ]
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        make("dynamic")(inputs("dynamic")[0], **call)


def test_the_tensors_must_have_the_modules_head_size():
    with pytest.raises(ValueError, match=r"\[1, 2, 3, 32\].*head_dim=16"):
        make("yarn")(torch.zeros(1, 2, 3, 32))
    with pytest.raises(TypeError, match=r"xs\[0\] is a NoneType"):
        make("yarn")(None)


def test_tables_name_a_bad_argument():
    with pytest.raises(TypeError, match="positions is a range"):
        make("yarn").tables(range(4))
    with pytest.raises(TypeError, match=r"dtype is torch\.int32"):
        make("yarn").tables(torch.arange(4), dtype=torch.int32)


def test_a_pickle_holds_the_arguments_as_they_were_given():
    scaling = {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}
    rope = RotaryEmbedding(4, scaling=scaling, max_position_embeddings=8)
    scaling["long_factor"][0] = 9
    written = pickle.dumps(rope)
    assert written.count(b"fused_rope") == 1 and b"long_factor" in written
    assert torch.equal(pickle.loads(written).frequencies(20)[0], rope.frequencies(20)[0])
