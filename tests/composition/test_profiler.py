"""Each eager call has one row in torch.profiler, with the name of its operator."""

import collections

import pytest
import torch
from torch.testing import assert_close

from fused_rope import RotaryEmbedding, fused_norm_rope, fused_rope, fused_rope_to_cache
from fused_rope.compat.flash_attn import apply_rotary_emb_qkv_

ANGLES = {"base": 100.0, "offset": 1}
TABLE = torch.linspace(-1, 1, 20).view(5, 4)


def store(x, **keywords):
    caches, slots = torch.zeros(2, 1, 10, 3, 8), torch.arange(10).view(2, 5)
    return fused_rope_to_cache(x, x, x, *caches, slots, **ANGLES, **keywords)


def gradient(function):
    def step(x):
        x = x.requires_grad_()
        return torch.autograd.grad(function(x * 1), x, torch.ones_like(x))

    return step


def packed(x):
    return apply_rotary_emb_qkv_(x, TABLE, TABLE, num_heads_q=1)


CALLS = [
    (lambda x: fused_rope(x, **ANGLES), {"rope": 1}),
    (RotaryEmbedding(8), {"rope": 1}),
    (lambda x: fused_rope(x, inplace=True, **ANGLES), {"rope_": 1}),
    (lambda x: fused_rope(x, out=x * 0, **ANGLES), {"rope_into": 1}),
    (lambda x: fused_norm_rope(x, x, None, None, **ANGLES), {"norm_rope": 1}),
    (
        lambda x: fused_norm_rope(x, None, None, None, out=(x, None), **ANGLES),
        {"norm_rope_into": 1},
    ),
    (store, {"rope_to_cache": 1}),
    (lambda x: store(x, out=x * 0), {"rope_to_cache_into": 1}),
    (gradient(lambda x: fused_rope(x, **ANGLES)), {"rope": 2}),
    (gradient(lambda x: fused_rope(x, inplace=True, **ANGLES)), {"rope_": 1, "rope": 1}),
    (gradient(packed), {"rope_": 1, "rope_into": 1}),
    (
        gradient(lambda x: fused_norm_rope(x, None, None, None, **ANGLES)[0]),
        {"norm_rope": 1, "norm_rope_backward": 1},
    ),
]


@pytest.mark.parametrize(("call", "rows"), CALLS)
def test_each_call_has_its_row(call, rows):
    x = torch.randn(2, 5, 3, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call(x.clone())
    names = [event.name.partition("fused_rope::")[2] for event in profile.events()]
    assert collections.Counter(filter(None, names)) == rows
    assert_close(result, call(x.clone()))
