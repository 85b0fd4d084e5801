"""torch.compile, the operators' registrations, and tracing with symbolic shapes."""

import itertools
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

from fused_rope import RotaryEmbedding, fused_rope, fused_rotary_position_embedding, reference
from fused_rope._core import Call, Options
from fused_rope._core.ops import ROPE, Operator
from tests.support import writes
from tests.support.layers import FUSED, each_device, gradients, stacks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _cold_compiler():
    with writes.cold_compiler():
        yield


def compiled_once(function, backend="inductor"):
    fast = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *a, **k: fast(*a, **k))


@each_device
def test_one_compilation_trains_at_every_length(device):
    model, plain = stacks(device)
    fast = compiled_once(model)
    for tokens in (17, 33):
        x = torch.randn(3, tokens, 16, device=device)
        y, wanted = fast(x), plain(x)
        assert_close(y, wanted)
        assert_close(gradients(model, y), gradients(plain, wanted))


@each_device
@pytest.mark.parametrize(("inplace", "training"), list(itertools.product([False, True], repeat=2)))
def test_one_compilation_serves_every_offset(device, inplace, training):
    cos, sin = torch.randn(2, 99, 4, device=device)

    def step(x, offset, rope=fused_rope, **keywords):
        qkv = x * 2
        q, k = rope(qkv[:, :, :3], qkv[:, :, 3:5], cos=cos, sin=sin, offset=offset, **keywords)
        return qkv if keywords else torch.cat((q, k, qkv[:, :, 5:]), 2)

    fast = compiled_once(step)
    for tokens, offset in [(16, 5), (33, 9), (7, 0), (11, 1)]:
        x = torch.randn(2, tokens, 6, 8, device=device, requires_grad=training)
        y, wanted = (
            fast(x, offset, **({"inplace": True} if inplace else {})),
            step(x, offset, reference.rope),
        )
        assert_close(y, wanted)
        if training:
            assert_close(*(torch.autograd.grad(result, x, x) for result in (y, wanted)))
    with pytest.raises(IndexError, match="99 rows"):
        fast(x, 95, **({"inplace": True} if inplace else {}))


@each_device
def test_compiled_inference_works_in_place_with_no_copy(device):
    q, k = torch.randn(2, 5, 4, 8, device=device), torch.randn(2, 5, 2, 8, device=device)
    wanted = reference.rope(q, k, base=100.0)
    fast = torch.compile(lambda q, k: fused_rope(q, k, base=100.0, inplace=True), fullgraph=True)
    results, (code,) = run_and_get_code(fast, q, k)
    assert results[0] is q and results[1] is k
    assert_close(results, wanted)
    assert "fused_rope.rope_." in code and "= empty_strided" not in code.split("def call(")[1]


@each_device
@pytest.mark.parametrize("storage", [torch.float32, torch.float8_e4m3fn])
def test_a_compiled_cache_step_writes_the_callers_caches(device, storage):
    def step(qkv, weight, k_cache, v_cache, slots, lengths, ops=FUSED):
        q, k, v = qkv.split([4, 2, 2], 2)
        return ops.rope_to_cache(
            q, k, v, k_cache, v_cache, slots, k_weight=weight, norm="k", base=100.0, offset=lengths
        )

    fast = compiled_once(step)
    caches = [torch.zeros(9, 16, 2, 8, device=device).to(storage) for _ in range(4)]
    for batch in (3, 5):
        qkv, weight = torch.randn(batch, 1, 8, 8, device=device), torch.randn(8, device=device)
        lengths = torch.randint(16, (batch,), device=device)
        slots = (torch.arange(batch, device=device) * 16 + lengths)[:, None]
        q = fast(qkv, weight, *caches[:2], slots, lengths)
        assert_close(q, step(qkv, weight, *caches[2:], slots, lengths, reference))
        assert_close([c.float() for c in caches[:2]], [c.float() for c in caches[2:]])


@parameterized.expand([(False,), (True,)])
def test_compiled_paddle_operator(learned):
    def step(q, k, angles, ids):
        return fused_rotary_position_embedding(
            q, k, None, angles.sin(), angles.cos(), ids, False, True
        )[:2]

    fast = compiled_once(step, "aot_eager")
    for tokens in (16, 33):
        q, k = (torch.randn(tokens, 2, heads, 8, requires_grad=True) for heads in (4, 3))
        inputs = (
            q,
            k,
            torch.randn(1, 40, 1, 8, requires_grad=learned),
            torch.randint(40, (2, tokens)),
        )
        ys, wanted = fast(*inputs), step(*inputs)
        assert_close(ys, wanted)
        assert_close(*(torch.autograd.grad(y, inputs[: 2 + learned], (q, k)) for y in (ys, wanted)))


@parameterized.expand([("inductor", False), ("aot_eager", True)])
def test_the_modules_norm_across_heads_trains_with_any_of_its_inputs_frozen(backend, frozen):
    rope = RotaryEmbedding(8, base=100.0, rotary_dim=4)

    def step(q, k, q_weight, k_weight, table):
        q, k = rope.norm_rope(q, k, q_weight, k_weight, eps=None, across_heads=True, offset=3)
        return FUSED.norm_rope(q, k, None, None, cos=table, sin=table.flip(0))

    fast = compiled_once(step, backend)
    for tokens in (16, 33):
        xs = [torch.randn(2, tokens, heads, 8, requires_grad=True) for heads in (5, 3)]
        rest = [torch.randn(size, requires_grad=not frozen) for size in ([40], [24], [99, 4])]
        ys, wanted = fast(*xs, *rest), step(*xs, *rest)
        assert_close(ys, wanted)
        leaves = xs + rest * (not frozen)
        assert_close(
            *(torch.autograd.grad(y, leaves, xs) for y in (ys, wanted)), rtol=1e-4, atol=1e-4
        )


def test_a_changed_base_is_not_mistaken_for_the_compiled_one():
    fast = torch.compile(
        lambda x, base: fused_rope(x, base=base), backend="aot_eager", fullgraph=True
    )
    x = torch.randn(2, 5, 3, 8)
    for base in (100.0, 200.0, 300.0):
        assert_close(fast(x, base), reference.rope(x, base=base))


def test_packed_sequences_compile_once():
    def step(x, cu_seqlens, rope=fused_rope):
        return rope(x, base=100.0, layout="thd", cu_seqlens=cu_seqlens, rotary_dim=4)

    fast = compiled_once(step, "aot_eager")
    for tokens, bounds in [(9, [0, 2, 2, 7]), (14, [0, 3, 4, 9, 14])]:
        x = torch.randn(tokens, 3, 8)
        assert_close(fast(x, torch.tensor(bounds)), step(x, torch.tensor(bounds), reference.rope))


@parameterized.expand(
    [
        ({"positions": torch.tensor([9])}, IndexError),
        ({"offset": torch.tensor(-1)}, IndexError),
        ({"offset": 9}, IndexError),
        ({"cu_seqlens": torch.tensor([0, 2])}, ValueError),
    ]
)
def test_a_bad_value_has_eagers_error(keywords, error):
    x, table = torch.randn(1, 3, 8), torch.randn(9, 4)
    fast = compiled_once(
        lambda x: fused_rope(x, cos=table, sin=table, layout="thd", **keywords), "aot_eager"
    )
    with pytest.raises(error):
        fast(x)


@parameterized.expand(
    [({"offset": True}, TypeError), ({"inverse": 1}, TypeError), ({"rotary_dim": 3}, ValueError)]
)
def test_a_bad_argument_has_eagers_error(keywords, error):
    fast = torch.compile(lambda x: fused_rope(x, base=100.0, **keywords), backend="aot_eager")
    with pytest.raises(error, match=next(iter(keywords))):
        fast(torch.randn(2, 5, 3, 8))


def test_an_int_may_stand_for_a_float():
    fast = torch.compile(
        lambda x, base: fused_rope(x, base=base), backend="aot_eager", fullgraph=True, dynamic=True
    )
    x = torch.randn(2, 5, 3, 8)
    for base in (100, 200):
        assert_close(fast(x, base), reference.rope(x, base=base))


def test_compiled_code_does_not_pay_for_the_dispatcher_but_is_seen_by_the_profiler():
    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, k_cache, v_cache, slots):
        q, k = FUSED.norm_rope(
            x, FUSED.rope(x, base=100.0), None, None, base=100.0, across_heads=True
        )
        return FUSED.rope_to_cache(q, k, x, k_cache, v_cache, slots, base=100.0, offset=0)

    caches = [torch.zeros(4, 6, 3, 8) for _ in range(2)]
    arguments = torch.randn(2, 5, 3, 8), *caches, torch.arange(10).view(2, 5)
    wanted = step(*arguments)
    with mock.patch.object(Operator, "as_call", side_effect=AssertionError):
        assert_close(step(*arguments), wanted)
    with torch.autograd.profiler.profile() as profile:
        assert_close(step(*arguments), wanted)
    rows = {event.name for event in profile.function_events}
    assert {f"fused_rope::{name}" for name in ("rope", "norm_rope", "rope_to_cache")} <= rows


@each_device
def test_opcheck(device):
    def random(*shape, grad=False):
        return torch.randn(shape, device=device, requires_grad=grad)

    def qk(grad):
        return [random(2, 5, heads, 8).transpose(1, 2).requires_grad_(grad) for heads in (4, 2)]

    ops, positions = torch.ops.fused_rope, torch.randint(6, (2, 5), device=device)
    for options in (
        Options(base=100.0, offset=3, rotary_dim=4, interleaved=True),
        Options(
            cos=random(9, 8), sin=random(9, 8), positions=positions, offset=positions[:, 0] // 2
        ),
    ):
        rest = ROPE.arguments(Call((), options._replace(layout="bhsd")))[1:]
        torch.library.opcheck(ops.rope.default, (qk(True), *rest))
        torch.library.opcheck(ops.rope_.default, (qk(False), *rest))
        norm = (None, True, 1e-6, 0.0)
        torch.library.opcheck(
            ops.norm_rope.default, (*qk(True), random(8, grad=True), *norm, *rest)
        )
        torch.library.opcheck(
            ops.norm_rope_backward.default, (*qk(False), *qk(False), random(8), *norm, *rest)
        )
        slots = torch.arange(10, device=device).view(2, 5)
        cache = (qk(False)[1], random(3, 4, 2, 8), random(3, 4, 2, 8), slots, None, None)
        torch.library.opcheck(
            ops.rope_to_cache.default, (*cache, *qk(False), random(8), *norm, *rest)
        )
    torch.library.opcheck(ops.rope_for_cache.default, (*cache, *qk(False), random(8), *norm, *rest))


def attend(q, k, v):
    return torch.einsum("bhst,bthd->bshd", torch.einsum("bshd,bthd->bhst", q, k).softmax(-1), v)


def train(q, k, v, weight, ops=FUSED):
    leaves = [t.detach().requires_grad_() for t in (q, k, weight)]
    rotated = ops.norm_rope(*leaves, None, base=100.0)
    y = attend(*rotated, ops.rope(leaves[1] + v, base=100.0))
    return y, *torch.autograd.grad(y.sum(), leaves)


def decode(q, k, v, k_cache, v_cache, slots, ops=FUSED):
    past = k_cache.shape[1] - q.shape[1]
    q = ops.rope_to_cache(q, k, v, k_cache, v_cache, slots, base=100.0, offset=past)
    return attend(q, k_cache, v_cache), ops.rope(k, base=100.0, offset=past)


def example(function, batch, tokens, heads, device="cpu"):
    xs = [torch.randn(batch, tokens, heads, 8, device=device) for _ in range(3)]
    if function is train:
        return [*xs, torch.randn(8, device=device)]
    length = 2 * tokens + 11
    caches = [torch.randn(batch, length, heads, 8, device=device) for _ in range(2)]
    slots = (
        torch.arange(batch * length, device=device).view(batch, length).narrow(1, -tokens, tokens)
    )
    return [*xs, *caches, slots.clone()]


@parameterized.expand(itertools.product([train, decode], ["cpu", "meta"]))
def test_a_symbolic_trace_holds_for_other_batches_lengths_and_heads(function, device):
    graph = make_fx(lambda *xs: function(*xs), tracing_mode="symbolic")(
        *example(function, 2, 5, 3, device)
    )
    assert "torch.ops.fused_rope." in graph.code
    (output,) = graph.graph.find_nodes(op="output")
    assert all(size.node.expr.is_Symbol for size in output.args[0][0].meta["val"].shape[:3])
    inputs = example(function, 4, 9, 6)
    results = graph(*(x.clone().to(device) for x in inputs))
    wanted = function(*inputs, ops=reference)
    assert_close(results, [y.to(device) for y in wanted], rtol=1e-4, atol=1e-5)


@parameterized.expand(
    [
        ({"rope_type": "dynamic", "factor": 4.0},),
        (
            {
                "rope_type": "longrope",
                "short_factor": [1.0] * 4,
                "long_factor": [3.0] * 4,
                "original_max_position_embeddings": 16,
            },
        ),
    ]
)
def test_a_symbolic_trace_of_a_short_call_has_the_long_frequencies_too(scaling):
    rope = RotaryEmbedding(8, scaling=scaling, max_position_embeddings=16)
    graph = make_fx(lambda x: rope(x), tracing_mode="symbolic")(torch.randn(2, 5, 3, 8))
    for tokens in (7, 40):
        x = torch.randn(2, tokens, 3, 8)
        assert_close(graph(x), rope(x))


@parameterized.expand([(torch.float32,), (torch.float8_e4m3fn,)])
def test_the_cache_step_in_plain_operators_never_reads_a_value_on_the_host(storage):
    """Meta tensors have none to read, so whatever would synchronise a device fails on them."""
    q, k, v, k_cache, v_cache, slots = example(decode, 2, 5, 3, "meta")
    caches, table = (k_cache.to(storage), v_cache.to(storage)), q.new_empty(9, 4)
    y = reference.rope_to_cache(q, k, v, *caches, slots, cos=table, sin=table, positions=slots)
    assert y.shape == q.shape and all(cache._version > 0 for cache in caches)


@parameterized.expand([("cpu",), ("cuda",), ("meta",)])
def test_fake_tensors_keep_their_symbols_and_strides(device):
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        batch, tokens, heads = (shapes.create_unbacked_symint() for _ in range(3))
        for size in (batch, tokens, heads):
            torch._check(size >= 2)
        q, k, v = (torch.empty(batch, tokens, heads, 8, device=device) for _ in range(3))
        cos = torch.empty(1, tokens, 1, 8, device=device)
        caches = [torch.empty(batch, tokens + 7, heads, 8, device=device) for _ in range(2)]
        slots = torch.empty(batch, tokens, dtype=torch.int64, device=device)
        results = [
            *FUSED.rope(q, k, cos=cos, sin=cos),
            *FUSED.norm_rope(
                q, k, torch.empty(8, device=device), None, base=100.0, positions=slots
            ),
            FUSED.rope_to_cache(q, k, v, *caches, slots, base=100.0, offset=tokens),
        ]
        for y in results:
            assert y.device.type == device and str((y.shape, y.stride())) == str(
                (q.shape, q.stride())
            )
        with pytest.raises(ValueError, match="rotary_dim is 3"):
            FUSED.rope(q, base=100.0, rotary_dim=3)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_tracers_of_real_tensors_record_the_call():
    def step(q, k):
        return *FUSED.rope(q, k, base=100.0), *FUSED.norm_rope(q, k, None, None, base=100.0)

    first, second = ([torch.randn(2, 5, 3, 8) for _ in range(2)] for _ in range(2))
    tracers = [
        make_fx(step)(*first),
        make_fx(step, pre_dispatch=True)(*first),
        torch.jit.trace(step, first),
    ]
    for traced in tracers:
        assert_close(tuple(traced(*second)), step(*second))
