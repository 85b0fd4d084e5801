"""Chooses the cheapest way to the kernels that is still right.

1. Plain eager tensors with no gradient go straight to the binding.
2. Plain eager training goes through an autograd Function.
3. Everything else goes through the registered operator.
"""

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _checks, _dtensor, _kernels, _native, _ops
from ._options import Options, Tensors, present
from ._torch_private import exporting, transformed, watched


def rope(
    xs: Tensors, options: tuple[Any, ...], inplace: bool = False, checked: bool = False
) -> Any:
    """`options` has the fields of Options, which takes longer to make than a tuple does."""
    if not watched() and type(inplace) is bool:
        ys = _native.kernels.rope(xs, options, inplace, False)
        if type(ys) is tuple:
            return ys
        if ys is None and not inplace:
            return _Rope.apply(Options._make(options), *xs)
    o = Options(*options)
    if checked:
        return _through_operator(xs, o, inplace)
    _checks.check_flag("inplace", inplace)
    o = _checks.check(xs, o)
    if inplace:
        _checks.check_writable(xs, o)
    # The check may have turned, say, a NumPy offset into one that the binding takes.
    return rope(xs, o, inplace, checked=True)


def _through_operator(xs: Tensors, o: Options, inplace: bool) -> Tensors:
    distributed = _dtensor.any_distributed(*xs, *o)
    if inplace and not distributed and _can_mutate(xs, o):
        _ops.rope_(xs, o)
        return xs
    # Angles that need a gradient save the inputs, which in place are about to be overwritten.
    # Under a transform, the gradient may be wanted at a level that cannot be seen from here.
    learned = torch.is_grad_enabled() and any(t.requires_grad for t in o.angles())
    clones = inplace and (learned or transformed())
    inputs = tuple(x.clone() if clones and x is not None else x for x in xs)
    ys = _dtensor.on_shards(rope, inputs, o) if distributed else _ops.rope(inputs, o)
    return _kernels.write_back(xs, ys) if inplace else ys


def _can_mutate(xs: Tensors, o: Options) -> bool:
    """Exported programs stay functional, so that they can be lowered and differentiated."""
    if not torch.compiler.is_dynamo_compiling() or exporting() or transformed():
        return False
    tensors = (*present(xs), *o.angles())
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, o: Options, *xs: Tensor | None) -> Tensors:
        ys = _kernels.rope(xs, o)
        _autograd.save(ctx, o)
        results = zip(present(xs), present(ys), strict=True)
        ctx.mark_non_differentiable(*(y for x, y in results if not x.requires_grad))
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        return None, *_autograd.backward(ctx, rope, grads)
