"""Results written into the caller's tensors, on every back end."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized

from fused_rope import fused_norm_rope, fused_rope, reference
from tests.support import CPUS, DTYPES, bits, randn, scattered, strategies, tables
from tests.support.norms import qk

pytestmark = pytest.mark.usefixtures("backend")
KINDS = ["rope", "norm", "across heads"]


def operation(kind, xs, layout="bshd", functions=(fused_rope, fused_norm_rope)):
    """A function of q, k and the keywords."""
    if kind == "rope":
        return functions[0]
    across = kind == "across heads"
    weights = [randn(x.shape[-1] * (x.shape[layout.index("h")] if across else 1)) for x in xs]
    return lambda q, k, **keywords: functions[1](q, k, *weights, across_heads=across, **keywords)


@settings(max_examples=60)
@given(st.data())
def test_any_call_gives_the_same_in_any_outputs(data):
    xs, keywords = strategies.draw_call(data.draw, count=2)
    function = operation(data.draw(st.sampled_from(KINDS)), xs, keywords["layout"])
    wanted, before = function(*xs, **keywords), [x.clone() for x in xs]
    own = [data.draw(st.booleans()) for _ in xs]
    out = [
        x[...] if is_own else strategies.draw_strides(data.draw, x * torch.nan, 8)
        for x, is_own in zip(xs, own, strict=True)
    ]
    versions = [y._version for y in out]
    ys = function(*xs, out=out, **keywords)
    assert all(y is given and y._version > v for y, given, v in zip(ys, out, versions, strict=True))
    torch.testing.assert_close(ys, wanted)  # other strides may take a kernel that adds otherwise
    assert all(
        is_own or torch.equal(x, old) for x, old, is_own in zip(xs, before, own, strict=True)
    )


@parameterized.expand([(kind,) for kind in KINDS])
def test_two_streams_are_joined_with_no_allocation(kind):
    streams = [qk(tokens=tokens)[0] for tokens in (3, 4)]
    function = operation(kind, streams[0])
    wanted = [function(*xs, base=1e4) for xs in streams]
    joined = qk(tokens=7)[0]
    parts = [[y[:, :3] for y in joined], [y[:, 3:] for y in joined]]
    with torch.profiler.profile() as profile:
        for xs, out in zip(streams, parts, strict=True):
            function(*xs, base=1e4, out=out)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::empty")]
    assert all(map(torch.equal, joined, (torch.cat(ys, 1) for ys in zip(*wanted, strict=True))))


def test_one_tensor_and_absent_ones():
    (q, k), (weight, _) = qk()
    out = torch.empty_like(q)
    for function in (fused_rope, reference.rope):
        assert function(q, base=1e4, out=out.zero_()) is out
        torch.testing.assert_close(out, fused_rope(q, base=1e4))
    assert fused_rope(q, None, k, base=1e4, out=(out, None, k))[1] is None
    assert fused_norm_rope(q, None, weight, None, base=1e4, out=(out, None)) == (out, None)


@pytest.mark.parametrize("backend", CPUS[:1], indirect=True)
@pytest.mark.parametrize("kind, dtype", list(itertools.product(KINDS, DTYPES[1:3])))
def test_results_too_large_for_the_caches(backend, kind, dtype):
    """Those are streamed to memory, in either order of heads and tokens."""
    xs = [randn(1, 1, heads, 128, dtype=dtype).repeat(1, 1700, 1, 1) for heads in (37, 3)]
    function, source = operation(kind, xs), tables(1700, 64)
    wanted = function(*xs, **source)
    for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
        out = [scattered(x, order, gaps=(0, 0, 0, 16)) for x in xs]
        function(*xs, **source, out=out)
        if order[1] == 1 or kind != "norm":
            assert all(torch.equal(bits(y), bits(z)) for y, z in zip(out, wanted, strict=True))
        torch.testing.assert_close(tuple(out), wanted)


def like(x):
    return torch.zeros_like(x)


MISTAKES = [
    (lambda q, k: (like(q),), ValueError, "out has 1 entries"),
    (lambda q, k: (like(q), None), TypeError, r"out\[1\] is a NoneType"),
    (lambda q, k: (like(q), like(k).half()), TypeError, r"out\[1\] has dtype"),
    (lambda q, k: (like(q), like(k)[:1]), ValueError, r"out\[1\] has shape"),
    (lambda q, k: (like(q), like(k).to("meta")), ValueError, "is on meta"),
    (lambda q, k: (like(q), like(k)[:1].expand_as(k)), ValueError, "expanded"),
    (lambda q, k: (y := like(q), y), ValueError, "repeats an earlier"),
    (lambda q, k: (k, q), ValueError, r"out\[0\] overlaps"),
    (lambda q, k: (q.transpose(1, 2), k), ValueError, r"out\[0\] overlaps"),
    (lambda q, k: (like(q), like(k).requires_grad_()), RuntimeError, r"out\[1\] requires grad"),
    (lambda q, k: (like(q), like(k.requires_grad_())), RuntimeError, "requires grad"),
]


@parameterized.expand([(kind, *mistake) for kind in KINDS[:2] for mistake in MISTAKES])
def test_a_mistake_is_named_before_anything_is_written(kind, make, error, message):
    for functions in ((fused_rope, fused_norm_rope), (reference.rope, reference.norm_rope)):
        xs, _ = qk(heads=(3, 3))
        out = make(*xs)
        before = out[0].clone()
        with pytest.raises(error, match=message):
            operation(kind, xs, functions=functions)(*xs, base=1e4, out=out)
        assert torch.equal(out[0], before)


def test_an_output_that_is_its_own_input_is_called_by_that_name():
    (q, k), _ = qk(heads=(3, 3))
    k = k[:1].expand_as(k)
    with pytest.raises(ValueError, match=r"^xs\[1\] is expanded"):
        fused_rope(q, k, base=1e4, out=(like(q), k))
    with pytest.raises(ValueError, match=r"^k is expanded"):
        fused_norm_rope(q, k, None, None, base=1e4, out=(q, k))


def test_out_excludes_inplace_and_the_other_arguments_memory():
    (q, k), _ = qk(heads=(1, 1), batch=1, tokens=1)
    with pytest.raises(ValueError, match="only one of them"):
        fused_rope(q, base=1e4, inplace=True, out=q)
    with pytest.raises(ValueError, match="overlaps q_weight"):
        fused_norm_rope(q, None, k.flatten(), None, base=1e4, out=(k, None))
