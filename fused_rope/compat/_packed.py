"""Rotates the q and k that lie in one tensor with v, which is left as it is.

Rotating views of the tensor in place would do, but autograd then takes several copies and fills for
each view. Here the whole tensor is one step of the graph, and each direction is one launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import Options, Tensors, autograd, checks, native, route
from .._core.torch_private import are_plain, inplace_obstacle, needs_operator, profiled

# From the tensor to views that cover it: first those to rotate, and last v.
Split = Callable[[Tensor], tuple[Tensor, ...]]


def rope_parts(whole: Tensor, split: Split, options: Sequence[Options]) -> Tensor:
    """In place. `options` has one entry for all the rotated parts, or one for each."""
    if (
        torch.is_grad_enabled()
        and whole.requires_grad
        and len(options) == 1
        and not needs_operator()
    ):
        learned = any(t.requires_grad for t in options[0].angles())
        if not learned and are_plain(whole) and not inplace_obstacle(whole, True):
            return _RopeParts.apply(whole, split, options[0])  # type: ignore[no-any-return]
    _in_place(split(whole)[:-1], options)
    return whole


def _in_place(xs: Tensors, options: Sequence[Options]) -> None:
    if len(options) == 1:
        route.rope(xs, options[0], True)
        return
    # Whatever would stop a later launch has to be found before the first.
    for x, o in zip(xs, options, strict=True):
        o = checks.check((x,), o)
        checks.check_values((x,), o)
        checks.check_writable(xs, o)
    for x, o in zip(xs, options, strict=True):
        route.rope((x,), o, True)


def _rotated_copy(whole: Tensor, split: Split, o: Options) -> Tensor:
    if not (torch.is_grad_enabled() or needs_operator()):
        copy = torch.empty_like(whole)
        rope_and_copy = profiled("rope_into", native.kernels.rope_and_copy)
        if type(rope_and_copy(split(whole), o, split(copy))) is tuple:
            return copy
    copy = whole.clone()
    route.rope(split(copy)[:-1], o, True)
    return copy


class _RopeParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, split: Split, o: Options) -> Tensor:
        autograd.save(ctx, o)
        ctx.split = split
        route.rope(split(whole)[:-1], o, True)
        ctx.mark_dirty(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensors:
        o = autograd.load(ctx)[0]._replace(transpose=True)
        return None if grad is None else _rotated_copy(grad, ctx.split, o), None, None
