"""The derivative of the rotation, for both of the autograd Functions that wrap it.

The rotation is linear, so its backward is itself transposed, and it need not save its inputs.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._options import Options, Tensors, in_places_of, present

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


def rotate_present(rotate: Rotate, xs: Tensors, o: Options) -> Tensors:
    """Rotates gradients or tangents, any of which may be None."""
    given = tuple(present(xs))
    return in_places_of(xs, present(rotate(given, o))) if given else xs


def backward(ctx: Any, rotate: Rotate, grads: Tensors) -> Tensors:
    o, _ = load(ctx)
    needed = ctx.needs_input_grad[-len(grads) :]
    wanted = tuple(grad if need else None for grad, need in zip(grads, needed, strict=True))
    return rotate_present(rotate, wanted, o._replace(transpose=not o.transpose))
