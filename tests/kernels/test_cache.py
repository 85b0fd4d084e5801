"""fused_rope_to_cache against its steps taken one by one in float64, on every back end."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parameterized import parameterized

from fused_rope import fused_rope_to_cache, reference
from fused_rope._core import Cache, Call, Norm, Options
from fused_rope._core import kernels as core_kernels
from fused_rope._core import reference as plain
from tests import support
from tests.support import (
    DTYPES,
    FLOAT8,
    LAYOUTS,
    arithmetic_error,
    assert_rounded_once,
    bits,
    exactly,
    largest,
    randint,
    randn,
    scattered,
    shape_in,
    strategies,
    tables,
    tensor,
    unfused,
)

pytestmark = pytest.mark.usefixtures("backend")
BLOCKS, BLOCK_SIZE = 6, 5
NORM_KEYWORDS = ("eps", "weight_offset", "across_heads")


def by_token(x, layout):
    return (
        x if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"]).flatten(0, 1)
    )


def caches_for(k, v, layout="bshd", dtype=None):
    return [
        randn(BLOCKS, BLOCK_SIZE, *by_token(x, layout).shape[1:], dtype=dtype or x.dtype)
        for x in (k, v)
    ]


def distinct_slots(*shape):
    slots = torch.randperm(BLOCKS * BLOCK_SIZE)[: torch.Size(shape).numel()]
    return slots.view(shape).to(support.backend.device)


def qkv(head_dim=32, dtype=torch.float32, layout="bshd", v_dim=None, tokens=4):
    sizes = [(5, head_dim), (2, head_dim), (2, v_dim or head_dim)]
    return [randn(*shape_in(layout, 2, tokens, *size), dtype=dtype) for size in sizes]


def check(xs, caches, slots, function=fused_rope_to_cache, **arguments):
    keywords = dict(arguments)
    weights = [keywords.pop(name, None) for name in ("q_weight", "k_weight")]
    norm = keywords.pop("norm", None)
    names = norm if isinstance(norm, str) else "qk" if norm or weights[0] is not None else ""
    layout = keywords.get("layout", "bshd")
    inputs, old_caches = [x.clone() for x in xs], [cache.clone() for cache in caches]
    q = function(*xs, *caches, slots, **{"offset": 0} | arguments)
    assert all(map(torch.equal, xs, inputs))
    assert function is not fused_rope_to_cache or q.stride() == torch.empty_like(xs[0]).stride()

    slots = slots.flatten().cpu().long()
    stored = slots >= 0
    if "cu_seqlens" in keywords:
        stored &= torch.arange(len(slots)) < int(keywords["cu_seqlens"][-1])
    at = (slots[stored] // BLOCK_SIZE, slots[stored] % BLOCK_SIZE)
    results = [by_token(q, layout)[stored], caches[0][at]]
    for name, x, weight, result in zip("qk", xs, weights, results, strict=False):
        if name in names:
            exact = unfused(exactly(x), exactly(weight), **keywords)
            factor = 1 if weight is None else largest(weight) + keywords.get("weight_offset", 0)
            width = math.prod(x.shape[axis] for axis in support.norm_axes(**keywords))
            error = 3 * arithmetic_error(x.new_ones(1), keywords) * factor * width**0.5
        else:
            rest = {n: v for n, v in keywords.items() if n not in NORM_KEYWORDS}
            (exact,), error = support.expected([x], **rest), arithmetic_error(x, keywords)
        assert_rounded_once(result, by_token(exact, layout)[stored], error)
    assert torch.equal(by_token(q, layout)[~stored], by_token(xs[0], layout)[~stored])
    assert torch.equal(caches[1][at], by_token(xs[2], layout)[stored])
    for cache, old in zip(caches, old_caches, strict=True):
        old[at] = cache[at]
        assert torch.equal(cache, old)


@parameterized.expand(itertools.product(DTYPES, [False, True]))
def test_head_sizes_with_and_without_norms(dtype, interleaved):
    for head_dim, v_dim in [(128, 128), (64, 200), (192, 128), (80, 7), (6, 600), (512, 8)]:
        xs, weight = qkv(head_dim, dtype, v_dim=v_dim, tokens=2), randn(head_dim, dtype=dtype)
        norms = [{}, {"q_weight": weight, "k_weight": weight * 2, "weight_offset": 1.0}]
        for norm in norms:
            check(
                xs,
                caches_for(*xs[1:]),
                distinct_slots(2, 2),
                base=1e4,
                offset=3,
                interleaved=interleaved,
                **norm,
            )


def test_which_tensors_are_normalised():
    xs, weight = qkv(), randn(32)
    for norm in (
        {"norm": "q", "q_weight": weight},
        {"norm": "k", "k_weight": weight},
        {"norm": "q", "weight_offset": 1.0},
        {"norm": "k"},
        {"norm": "qk", "q_weight": weight},
        {"norm": True},
        {"norm": False},
        {"norm": True, "k_weight": weight},
    ):
        for function in (fused_rope_to_cache, reference.rope_to_cache):
            caches, slots = caches_for(*xs[1:]), distinct_slots(2, 4)
            check(xs, caches, slots, function, base=1e4, rotary_dim=16, **norm)


def test_without_a_norm_a_head_may_be_of_any_size():
    xs = qkv(1040, tokens=1)
    check(xs, caches_for(*xs[1:]), distinct_slots(2, 1), base=1e4, offset=1)


@parameterized.expand([(layout,) for layout in LAYOUTS])
def test_caches_that_are_views_of_one_buffer(layout):
    xs = qkv(64, torch.bfloat16, layout)
    buffer = randn(BLOCKS, 2, BLOCK_SIZE, 128, dtype=torch.bfloat16)
    slots = distinct_slots(4) if layout == "thd" else scattered(distinct_slots(2, 4).int(), (1, 0))
    check(xs, buffer.transpose(1, 2).split(64, -1), slots, layout=layout, **tables(4, 32))


def test_negative_slots_store_nothing_and_have_their_position_ignored():
    xs, weight = qkv(), randn(32)
    slots, source = tensor([[3, -1, 29, 0], [-(2**40), 7, -1, 11]]), tables(9, 16)
    positions = randint(0, 9, 2, 4)
    check(xs, caches_for(*xs[1:]), slots, positions=positions, q_weight=weight, norm="q", **source)
    for function in (fused_rope_to_cache, reference.rope_to_cache):
        results = []
        for given_positions in (positions, positions.masked_fill(slots < 0, 10**9)):
            caches = [cache * 0 for cache in caches_for(*xs[1:])]
            results.append(
                [function(*xs, *caches, slots, positions=given_positions, **source), *caches]
            )
        assert all(map(torch.equal, *results))
    # The last token's index is past the table, which the host must not mind.
    fused_rope_to_cache(
        *xs, *caches, tensor([[0, 1, 2, -1], [3, 4, 5, -1]]), offset=0, **tables(3, 16)
    )


def in_two_steps(q, k, v, k_cache, v_cache, slots, **keywords):
    """As a functional graph does it: the kernel makes the rows, and torch stores them."""
    norm, o = Norm(None, None, None, 1e-6, 0.0), Options(**keywords)
    cache = Cache(v, k_cache, v_cache, slots, None, None)
    new_q, *rows = core_kernels.rope_for_cache(Call((q, k), o, norm, cache))
    plain.store(rows, cache, o)
    return new_q


@parameterized.expand(itertools.product([reference.rope_to_cache, in_two_steps], range(3)))
def test_tokens_that_are_skipped_disturb_no_slot_when_torch_stores_the_rows(function, case):
    slots = [[-1, 0, -1, 7, 29, -1, -3, -1], [-1] * 8, [0, 1, 2, 3, 4, 5, 6, -1]][case]
    xs = qkv()
    check(xs, caches_for(*xs[1:]), tensor(slots).view(2, 4), function, base=1e4)


def test_packed_padding_stores_nothing():
    xs, slots = qkv(layout="thd", tokens=9), distinct_slots(9)
    slots[-1] = 10**6
    keywords = {"layout": "thd", "cu_seqlens": tensor([0, 4, 4, 7]), "offset": tensor([1, 0, 2])}
    check(xs, caches_for(*xs[1:], "thd"), slots, norm=True, **keywords, **tables(5, 16))


@settings(max_examples=60)
@given(st.data())
def test_any_call(data):
    (q, k), keywords = strategies.draw_call(data.draw, count=2)
    layout = keywords["layout"]
    v_shape = [*k.shape[:-1], data.draw(st.sampled_from([k.shape[-1], 8, 3]))]
    v = strategies.draw_strides(data.draw, randn(*v_shape, dtype=k.dtype), 8)
    caches = [strategies.draw_strides(data.draw, cache, 8) for cache in caches_for(k, v, layout)]
    slots = distinct_slots(*(q.shape[layout.index(axis)] for axis in "bst" if axis in layout))
    slots = slots.masked_fill(slots % 7 == 0, -1)
    if data.draw(st.booleans()):
        keywords |= {
            "q_weight": randn(q.shape[-1]),
            "norm": data.draw(st.sampled_from(["q", True])),
        }
    check([q, k, v], caches, slots, **keywords)
    check([q, k, v], caches, slots, reference.rope_to_cache, **keywords)


@parameterized.expand(itertools.product(FLOAT8, [None, 1.0, 0.37, 0.75, 2.0**-140, 3e38]))
def test_float8_rounds_as_torch_does_and_saturates(storage, scale):
    """Through v, which holds every float16 value: ties, subnormals, infinities and NaN."""
    v = torch.arange(-(2**15), 2**15).to(support.backend.device, torch.int16).view(torch.float16)
    v = v.view(1, 16, 4, 1024)
    scales = {} if scale is None else {"v_scale": tensor([scale])}
    largest_value = torch.finfo(storage).max
    wanted = (
        (v.cpu().float() / torch.tensor(scale or 1.0))
        .clamp(-largest_value, largest_value)
        .to(storage)
    )
    for function, step in [
        (fused_rope_to_cache, 1),
        (fused_rope_to_cache, 2),
        (reference.rope_to_cache, 1),
    ]:
        q = k = v.new_zeros(1, 16, 1, 16)
        cache = v.new_empty(4, 4, 4, 1024 * step, dtype=storage)[..., ::step]
        slots = torch.arange(16, device=v.device)[None]
        function(q, k, v, k.new_empty(4, 4, 1, 16), cache, slots, base=1e4, offset=0, **scales)
        torch.testing.assert_close(
            cache.cpu().float().flatten(), wanted.float().flatten(), rtol=0, atol=0, equal_nan=True
        )


@parameterized.expand(itertools.product(DTYPES, FLOAT8))
def test_float8_keys_are_rounded_once(dtype, storage):
    for head_dim, interleaved, normalised in [
        (128, False, True),
        (144, True, False),
        (72, False, True),
        (56, True, False),
        (46, False, True),
    ]:
        xs, slots = qkv(head_dim, dtype), distinct_slots(2, 4)
        caches, weight = caches_for(*xs[1:], dtype=storage), randn(head_dim) if normalised else None
        keywords = {"interleaved": interleaved, "rotary_dim": head_dim - 16, "base": 1e4}
        fused_rope_to_cache(
            *xs,
            *caches,
            slots,
            k_weight=weight,
            norm="k" if normalised else None,
            k_scale=tensor(0.3),
            offset=0,
            **keywords,
        )
        k = exactly(xs[1])
        exact = (
            unfused(k, exactly(weight), **keywords) if normalised else reference.rope(k, **keywords)
        )
        stored = caches[0].cpu().view(torch.uint8).flatten(0, 1)[slots.cpu()].view(storage)
        assert_rounded_once(stored, exact / float(tensor(0.3)), 5e-5)


@parameterized.expand(support.SPECIALISED)
def test_specialised_kernels(dtype, head_dim, interleaved):
    """With values narrower and wider than the keys, so that some threads have no chunk."""
    sources = support.usual_sources(dtype, head_dim, 4)
    for source, v_dim in zip(sources, itertools.cycle([head_dim, 16, 256]), strict=False):
        xs, slots = qkv(head_dim, dtype, v_dim=v_dim), distinct_slots(2, 4)
        slots[1, 2] = -1
        for weights in ({}, {"k_weight": randn(head_dim, dtype=dtype), "norm": "k"}):
            check(xs, caches_for(*xs[1:]), slots, interleaved=interleaved, **weights, **source)


def test_values_are_copied_bit_for_bit_and_the_caches_versions_rise():
    xs, slots = qkv(dtype=torch.float16), distinct_slots(2, 4)
    bits(xs[2]).copy_(randint(0x7C01, 0x7FFF, *xs[2].shape))  # NaNs with payloads
    caches = caches_for(*xs[1:])
    versions = [cache._version for cache in caches]
    fused_rope_to_cache(*xs, *caches, slots, base=1e4, offset=0)
    assert torch.equal(bits(caches[1]).flatten(0, 1)[slots], bits(xs[2]))
    assert all(cache._version > old for cache, old in zip(caches, versions, strict=True))


def own_rows(cache):
    return cache.flatten(0, 1)[:8].unflatten(0, (2, 4))


def float8_caches():
    return dict(zip(("k_cache", "v_cache"), caches_for(*qkv()[1:], dtype=FLOAT8[0]), strict=True))


@parameterized.expand(
    [
        (lambda a: {"k": None}, TypeError, "k is a NoneType"),
        (lambda a: {"v": [1]}, TypeError, "v is a list"),
        (lambda a: {"v": a["v"].half()}, TypeError, "v has dtype"),
        (lambda a: {"v": a["v"][:1]}, ValueError, "v has shape"),
        (lambda a: {"v": a["v"][0]}, ValueError, "v has shape"),
        (
            lambda a: {"slots": a["slots"].flatten()},
            ValueError,
            r"slots has shape \[8\]; expected \[2, 4\]",
        ),
        (lambda a: {"slots": a["slots"][:1]}, ValueError, "slots has shape"),
        (lambda a: {"slots": a["slots"].float()}, TypeError, "slots has dtype"),
        (lambda a: {"k_cache": a["k_cache"].half()}, TypeError, "k_cache has dtype"),
        (
            lambda a: {"k_cache": a["k_cache"].to(torch.float8_e5m2fnuz)},
            TypeError,
            "k_cache has dtype",
        ),
        (lambda a: {"k_cache": a["k_cache"][0]}, ValueError, "block_size"),
        (lambda a: {"k_cache": a["k_cache"][:, :, :1]}, ValueError, "k_cache has shape"),
        (lambda a: {"v_cache": a["v_cache"][..., :16]}, ValueError, "v_cache has shape"),
        (lambda a: {"v_cache": a["v_cache"][:, :4]}, ValueError, "v_cache has shape"),
        (
            lambda a: {"v_cache": a["v_cache"][:1].expand(6, -1, -1, -1)},
            ValueError,
            "v_cache is expanded",
        ),
        (lambda a: {"v_cache": a["k_cache"]}, ValueError, "v_cache repeats"),
        (lambda a: {"k": own_rows(a["k_cache"])}, ValueError, "k_cache overlaps k;"),
        (lambda a: {"v": own_rows(a["v_cache"])}, ValueError, "v_cache overlaps v;"),
        (
            lambda a: {"k_weight": a["v_cache"][1, 2, 0], "norm": "k"},
            ValueError,
            "v_cache overlaps k_weight",
        ),
        (
            lambda a: {"k_scale": tensor(1.0)},
            ValueError,
            "k_scale was given for a torch.float32 cache",
        ),
        (lambda a: float8_caches() | {"v_scale": "2"}, TypeError, "v_scale is a str"),
        (lambda a: float8_caches() | {"v_scale": randn(3)}, ValueError, "one element"),
        (
            lambda a: float8_caches() | {"v_scale": randn(1).double()},
            TypeError,
            "v_scale has dtype",
        ),
        (lambda a: {"norm": False, "q_weight": randn(32)}, ValueError, "norm is False"),
        (lambda a: {"norm": "rms"}, ValueError, "norm is 'rms'"),
        (lambda a: {"norm": 1}, TypeError, "norm is a int"),
        (lambda a: {"norm": "k", "q_weight": randn(32)}, ValueError, "but norm is 'k'"),
        (lambda a: {"v": a["v"].requires_grad_()}, RuntimeError, "v requires grad"),
        (
            lambda a: {"k_weight": randn(32).requires_grad_(), "norm": "k"},
            RuntimeError,
            "k_weight requires grad",
        ),
    ]
)
def test_errors(change, error, message):
    xs = qkv()
    caches = caches_for(*xs[1:])
    before = [cache.clone() for cache in caches]
    names = ("q", "k", "v", "k_cache", "v_cache", "slots")
    arguments = dict(zip(names, (*xs, *caches, distinct_slots(2, 4)), strict=True))
    for function in (fused_rope_to_cache, reference.rope_to_cache):
        with pytest.raises(error, match=message):
            function(**(arguments | change(arguments)), base=1e4, offset=0)
    assert all(map(torch.equal, caches, before))


@parameterized.expand(itertools.product(DTYPES[1:3], [(128, 128), (64, 200), (6, 6000)]))
def test_a_norm_across_heads(dtype, sizes):
    head_dim, v_dim = sizes
    xs, slots = qkv(head_dim, dtype, v_dim=v_dim, tokens=2), distinct_slots(2, 2)
    slots[1, 0] = -1
    q_weight, k_weight = randn(5 * head_dim, dtype=dtype), randn(2 * head_dim)
    keywords = {"across_heads": True, "k_weight": k_weight, "base": 1e4, "offset": 3}
    check(xs, caches_for(*xs[1:]), slots, norm="k", **keywords)
    check(xs, caches_for(*xs[1:]), slots, q_weight=q_weight, **keywords)

    narrow = caches_for(*xs[1:], dtype=FLOAT8[0])
    wanted = [cache.clone() for cache in narrow]
    for function, caches in ((fused_rope_to_cache, narrow), (reference.rope_to_cache, wanted)):
        function(*xs, *caches, slots, k_scale=tensor(0.37), norm="k", **keywords)
    assert all(torch.equal(exactly(a), exactly(b)) for a, b in zip(narrow, wanted, strict=True))
