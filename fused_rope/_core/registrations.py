"""What each operator does: on real tensors, on fake ones, under autograd and under vmap.

The functions here take a Call. `Operator.bound` turns an operator's arguments into one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import autograd, checks, kernels, ops, reference, torch_private
from .autograd import is_differentiated
from .ops import Operator, library
from .options import Call, Tensors, present


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fused_rope::{name}", fake, lib=library)


def run_fake(call: Call) -> Tensors:
    """As `kernels.run`, for tensors with no values: it only checks them and shapes the results."""
    checks.check_call(call)
    xs = present(call.xs)
    if call.out is not None:
        return call.out
    if call.cache is not None:
        return (call.cache.new_result(xs[0]),)
    weights = [] if call.grads is None else present(call.trained_weights())
    return *map(torch.empty_like, xs), *(w.new_empty(w.shape) for w in weights)


def _fake_for_cache(call: Call) -> Tensors:
    c: Any = call.cache
    rows = (cache.new_empty(c.slots.numel(), *cache.shape[2:]) for cache in (c.k_cache, c.v_cache))
    return c.new_result(call.xs[0]), *rows


def _by_reference(call: Call) -> Tensors:
    checks.check_values(call.xs, call.o)
    return reference.run(call)


def _differentiate_rope(call: Call) -> Tensors:
    """Written by hand because, with register_autograd, torch.func.jvp silently gives zero."""
    xs, o = call.xs, call.o
    if any(map(is_differentiated, o.angles())):
        if torch_private.in_func_transform():
            return _by_reference(call)
        return tuple(autograd.Rope.apply(ops.rope, o, True, o.cos, o.sin, o.inv_freq, *xs))
    live = [is_differentiated(x) for x in present(xs)]
    if not any(live):
        return autograd.below(ops.ROPE, call)
    with torch_private.enable_single_level_autograd_function():
        return tuple(autograd.OperatorRope.apply(o, live, torch_private.grad_modes(), *xs))  # type: ignore[attr-defined]


def _differentiate_norm_rope(call: Call) -> Tensors:
    if torch_private.in_func_transform():
        return _by_reference(call)
    assert call.norm is not None
    tensors = (*call.xs, *call.norm.weights(), call.o.cos, call.o.sin, call.o.inv_freq)
    if any(map(is_differentiated, present(tensors))):
        return tuple(autograd.NormRope.apply(False, call, *tensors))
    return autograd.below(ops.NORM_ROPE, call)


def _refuse_derivatives(operator: Operator, call: Call) -> Tensors:
    """torch's default Autograd kernel would drop them.

    An exported step may be run with gradients enabled, so an input that requires grad is an error
    only once a backward pass reaches the step.
    """
    if torch_private.in_func_transform():
        checks.check_no_derivatives(call)
    step = partial(autograd.below, operator, call)
    live = [x for x in call.tensors() if is_differentiated(x)]
    return autograd.NoGradient.apply(step, *live) if live else step()  # type: ignore[no-any-return]


def _refuse_gradient(grads: list[Tensor]) -> Tensor:
    raise RuntimeError(
        "a backward pass reached fused_rope_to_cache, which has no gradients; expected fused_rope "
        "or fused_norm_rope in a program that trains"
    )


def _vmap_rope(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    xs, x_dims, o = arguments[0], dims[0], ops.ROPE.as_call(ops.ROPE.unpack(arguments, {})).o
    heads = o.layout.index("h")
    per_head = o.cos is not None and o.cos.dim() == len(o.layout) and o.cos.shape[heads] != 1
    if per_head or any(dim is not None for dim in dims[1:]):

        def sample(values: Sequence[Any], axes: Sequence[int | None], i: int) -> list[Any]:
            return [v if d is None else v.select(d, i) for v, d in zip(values, axes, strict=True)]

        rope = torch.ops.fused_rope.rope.default
        results = [
            rope(sample(xs, x_dims, i), *sample(arguments[1:], dims[1:], i))
            for i in range(info.batch_size)
        ]
        return [torch.stack(ys) for ys in zip(*results, strict=True)], [0] * len(xs)
    # Any number of heads will do, so the mapped axis can pose as more heads in every layout.
    moved = [x if dim is None else x.movedim(dim, heads) for x, dim in zip(xs, x_dims, strict=True)]
    folded = tuple(x.flatten(heads, heads + 1) if x.dim() > len(o.layout) else x for x in moved)
    ys = [y.reshape(x.shape) for x, y in zip(moved, present(ops.rope(folded, o)), strict=True)]
    return ys, [None if dim is None else heads for dim in x_dims]


for _op in (ops.ROPE, ops.NORM_ROPE, ops.NORM_ROPE_BACKWARD, *ops.WRITERS):
    register(_op.name, _op.bound(kernels.run), _op.bound(run_fake))
_op = ops.ROPE_FOR_CACHE
register(_op.name, _op.bound(kernels.rope_for_cache), _op.bound(_fake_for_cache))
register("refuse_gradient", _refuse_gradient, lambda grads: grads[0].new_empty(()))

library.impl("rope", ops.ROPE.bound(_differentiate_rope), "Autograd")
library.impl("norm_rope", ops.NORM_ROPE.bound(_differentiate_norm_rope), "Autograd")
for _op in (ops.ROPE_TO_CACHE, ops.ROPE_FOR_CACHE):
    library.impl(_op.name, _op.bound(partial(_refuse_derivatives, _op)), "Autograd")

# "Batched" is the older vmap, behind is_grads_batched and vectorised Jacobians.
torch.library.register_vmap("fused_rope::rope", _vmap_rope, lib=library)
library.impl("rope", ops.ROPE.bound(_by_reference), "Batched")
for _op in (ops.NORM_ROPE, ops.NORM_ROPE_BACKWARD):
    for _key in ("Batched", "FuncTorchBatchedDecomposition"):
        library.impl(_op.name, _op.bound(_by_reference), _key)
