"""The derivatives, as autograd Functions.

The rotation is linear, so its backward is itself transposed, and it need not save its inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import kernels, ops, reference, torch_private
from .options import Call, Frozen, Norm, Options, Tensors, in_places_of, present

Rotate = Callable[[Tensors, Options], Tensors]


def save(ctx: Any, o: Options, *others: Tensor | None) -> list[Tensor | None]:
    """Saves `others` and the options' tensors, so autograd notices if they change meanwhile."""
    tensors = o.tensors()
    ctx.names = list(tensors)
    ctx.options = o._replace(**dict.fromkeys(tensors))  # type: ignore[arg-type]
    # Tables are often cached under inference mode, and autograd refuses to save such tensors.
    saved = [
        t.clone() if t is not None and t.is_inference() else t for t in (*tensors.values(), *others)
    ]
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    return saved


def load(ctx: Any) -> tuple[Options, Tensors]:
    saved, count = ctx.saved_tensors, len(ctx.names)
    return ctx.options._replace(**dict(zip(ctx.names, saved[:count], strict=True))), saved[count:]


def _rotate_present(rotate: Rotate, xs: Tensors, o: Options) -> Tensors:
    """Rotates gradients or tangents, any of which may be None."""
    given = tuple(present(xs))
    return in_places_of(xs, present(rotate(given, o))) if given else xs


def _rotate_back(ctx: Any, rotate: Rotate, grads: Tensors, o: Options) -> Tensors:
    needed = ctx.needs_input_grad[-len(grads) :]
    wanted = tuple(grad if need else None for grad, need in zip(grads, needed, strict=True))
    return _rotate_present(rotate, wanted, o._replace(transpose=not o.transpose))


def below(operator: Callable[[Call], Tensors], call: Call) -> Tensors:
    """Calls an operator from its own Autograd kernel, without coming back to that kernel."""
    with torch_private.below_autograd():
        return operator(call)


def is_differentiated(tensor: Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or torch_private.has_tangent(tensor)


class Rope(torch.autograd.Function):
    """`rotate` chooses the route for the gradients, which may not be plain tensors.

    If the angles are `learned`, `tensors` begin with cos, sin and inv_freq, whose gradients are
    made by plain operators. Otherwise they are only the tensors to rotate, and are plain.
    """

    @staticmethod
    def forward(ctx: Any, rotate: Rotate, o: Options, learned: bool, *tensors: Any) -> Tensors:
        ctx.rotate = rotate
        if learned:
            save(ctx, o, *tensors[3:])
            return below(ops.new_results, Call(tensors[3:], o))
        ys: Tensors = kernels.run(Call(tensors, o))
        save(ctx, o)
        results = zip(ys, ctx.needs_input_grad[3:], strict=True)
        ctx.mark_non_differentiable(*[y for y, needed in results if y is not None and not needed])
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        o, xs = load(ctx)
        angles = reference.angle_gradients(grads, xs, o, ctx.needs_input_grad[3:6]) if xs else ()
        return None, None, None, *angles, *_rotate_back(ctx, ctx.rotate, grads, o)


class RotatedInPlace(torch.autograd.Function):
    """Tells autograd that `x` has just been rotated in place.

    A Function that writes to a view may have only one result, so each tensor needs its own. The
    write is left out of it, so that all the tensors still share one launch.
    """

    @staticmethod
    def forward(ctx: Any, rotate: Rotate, o: Options, x: Tensor) -> Tensor:
        save(ctx, o)
        ctx.rotate = rotate
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensors:
        return None, None, *_rotate_back(ctx, ctx.rotate, (grad,), load(ctx)[0])


class OperatorRope(torch_private.SingleLevelFunction):
    """Differentiates at one level of torch.func, and leaves the levels below to the operator."""

    @staticmethod
    def forward(ctx: Any, o: Options, live: list[bool], modes: Any, *xs: Tensor) -> Tensors:
        ctx.save_for_forward(*save(ctx, o))
        # autograd turned both modes off, which would hide the call from the levels below.
        with torch_private.restored_grad_modes(modes):
            ys = below(ops.new_results, Call(xs, o))
        ctx.mark_non_differentiable(*(y for y, on in zip(ys, live, strict=True) if not on))
        ctx.results = [
            (y.shape, y.dtype) if on else None for y, on in zip(present(ys), live, strict=True)
        ]
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        return None, None, None, *_rotate_back(ctx, ops.rope, grads, load(ctx)[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        ys = _rotate_present(ops.rope, tangents[3:], load(ctx)[0])
        # autograd wants a tangent for every differentiable result.
        device = present(ys)[0].device
        return tuple(
            torch.zeros(result[0], dtype=result[1], device=device) if y is None and result else y
            for y, result in zip(ys, ctx.results, strict=True)
        )


class NormRope(torch.autograd.Function):
    """Saves only its inputs. `direct` says whether the binding may be called as it is.

    `tensors` repeat the call's, so that autograd sees them: q, k and their weights, and then cos,
    sin and inv_freq unless it is direct.
    """

    @staticmethod
    def forward(ctx: Any, direct: bool, call: Any, *tensors: Any) -> Tensors:
        ys = kernels.run(call) if direct else below(ops.new_results, call)
        save(ctx, call.o, *tensors[:4])
        ctx.direct, ctx.scalars = direct, call.norm[2:]
        live = [t is not None and t.requires_grad for t in tensors]
        dead = [y for i, y in enumerate(ys) if not (live[i] or live[i + 2] or any(live[4:]))]
        ctx.mark_non_differentiable(*present(dead))
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        o, saved = load(ctx)
        needed = ctx.needs_input_grad[2:]
        # The kernel's first tensor must be there, so a k that is alone takes the place of q.
        order = [i for i in (0, 1) if grads[i] is not None and (needed[i] or needed[i + 2])]
        results: list[Tensor | None] = [None] * len(needed)
        if order:
            given, xs, weights = (
                (*(tensors[i] for i in order), None)[:2] for tensors in (grads, saved, saved[2:])
            )
            norm = Norm._make((*weights, *ctx.scalars))
            frozen = Frozen(*(not needed[i + 2] for i in order))
            found = norm_backward(Call(xs, o, norm, grads=given, frozen=frozen), ctx.direct)
            for place, i in enumerate(order):
                results[i], results[i + 2] = found[place], found[place + 2]
        if any(needed[4:]):
            norm = Norm._make((*saved[2:], *ctx.scalars))
            rotated = reference.rms_norm(saved[:2], norm, o.layout)
            results[4:] = reference.angle_gradients(grads, rotated, o, needed[4:])
        return None, None, *results


class NoGradient(torch.autograd.Function):
    """Calls `step`, whose results depend on `inputs`. A backward pass through them is an error.

    An operator raises it, and not `backward` itself, which torch.compile traces even if the
    program never asks for a gradient.
    """

    @staticmethod
    def forward(ctx: Any, step: Callable[[], Tensors], *inputs: Tensor) -> Tensors:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs]
        return step()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        refusal = torch.ops.fused_rope.refuse_gradient.default(grads)
        return None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


def norm_backward(call: Call, direct: bool) -> Any:
    if torch.is_grad_enabled() or torch_private.in_func_transform():
        return reference.run(call)  # which is differentiable in its turn
    grads = present(call.grads or ())
    if direct and not torch_private.needs_operator() and torch_private.are_plain(*grads):
        return torch_private.profiled("norm_rope_backward", kernels.run)(call)
    return ops.new_results(call)
