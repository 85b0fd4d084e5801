"""Normalises and rotates several streams of tokens straight into their concatenation.

`out=` does that without gradients. Here each write is also a step of the graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import Call, Frozen, Norm, Options, autograd, route
from ..._core.torch_private import are_plain, in_func_transform, making_graph


class Stream(NamedTuple):
    """A tensor, and what is yet to be done to it. With no options, that is nothing."""

    x: Tensor
    norm: Norm | None = None  # for this tensor as q
    options: Options | None = None

    def result(self) -> Tensor:
        if self.options is None:
            return self.x
        if self.norm is None:
            return route.rope((self.x,), self.options)[0]  # type: ignore[no-any-return]
        return route.norm_rope((self.x, None), self.norm, self.options)[0]  # type: ignore[no-any-return]


def joined(streams: Sequence[Stream], axis: int) -> Tensor:
    """`torch.cat` of their results. They have one dtype, and differ in size only along `axis`."""
    if making_graph() or in_func_transform() or not all(map(_can_write, streams)):
        return torch.cat([stream.result() for stream in streams], axis)
    shape, start = list(streams[0].x.shape), 0
    shape[axis] = sum(stream.x.shape[axis] for stream in streams)
    whole = streams[0].x.new_empty(shape)
    for x, norm, o in streams:
        weight, scalars = (None, None) if norm is None else (norm.q_weight, norm[2:])
        whole = _Write.apply(whole, x, weight, (axis, start, x.shape[axis]), scalars, o)
        start += x.shape[axis]
    return whole


def _can_write(stream: Stream) -> bool:
    angles = stream.options.angles() if stream.options else []
    return are_plain(stream.x, *angles) and not any(t.requires_grad for t in angles)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, x: Tensor, weight: Tensor | None, *settings: Any) -> Any:
        ctx.place, ctx.scalars, o = settings
        out = whole.narrow(*ctx.place)
        if o is None:
            out.copy_(x)
        elif ctx.scalars is None:
            route.rope((x,), o, False, (out,))
        else:
            route.norm_rope((x, None), (weight, None, *ctx.scalars), o, (out, None))
        if o is not None:
            autograd.save(ctx, o, *((x, weight) if ctx.scalars else ()))
        ctx.copied = o is None
        ctx.mark_dirty(whole)
        return whole

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradient of the whole goes on unchanged: the earlier writes read only their parts."""
        if whole is None or not any(ctx.needs_input_grad[1:3]):
            return whole, *[None] * 5
        grad, weight_grad = whole.narrow(*ctx.place), None
        if not ctx.copied:
            o, saved = autograd.load(ctx)
            if ctx.scalars is None:
                (grad,) = route.rope((grad,), o._replace(transpose=True))
            else:
                norm = Norm._make((saved[1], None, *ctx.scalars))
                frozen = Frozen(not ctx.needs_input_grad[2])
                call = Call((saved[0], None), o, norm, grads=(grad, None), frozen=frozen)
                grad, _, weight_grad, _ = autograd.norm_backward(call, direct=False)
        return whole, grad, weight_grad, None, None, None
