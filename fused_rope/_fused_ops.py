"""The fused operations as registered operators, and the derivative of norm and rotation.

Saved programs hold these schemas, so they may grow only by optional arguments at the end.
"""

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _fused_checks, _fused_reference, _kernels, _torch_private
from ._ops import OPTIONS_SCHEMA, TAGS, is_differentiated, library, to_arguments, to_options
from ._options import Cache, Norm, Options, Tensors, in_places_of, present

_INPUTS = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, bool? norm, float eps, "
    "float weight_offset"
)
_CACHE = (
    "Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor? k_scale, "
    "Tensor? v_scale"
)

# The lists leave out the results for whichever of k and the weights are None.
library.define(f"norm_rope({_INPUTS}, {OPTIONS_SCHEMA}) -> Tensor[]", tags=TAGS)
library.define(
    f"norm_rope_backward(Tensor q_grad, Tensor? k_grad, {_INPUTS}, {OPTIONS_SCHEMA}) -> Tensor[]",
    tags=TAGS,
)
library.define(f"rope_to_cache({_CACHE}, {_INPUTS}, {OPTIONS_SCHEMA}) -> Tensor", tags=TAGS)


def parse(arguments: tuple[Any, ...]) -> tuple[Tensors, Norm, Options]:
    return arguments[:2], Norm._make(arguments[2:7]), to_options(arguments[7:])


def _parse_cache(arguments: tuple[Any, ...]) -> tuple[Tensors, Norm, Cache, Options]:
    xs, norm, o = parse(arguments[6:])
    return xs, norm, Cache._make(arguments[:6]), o


def norm_rope(xs: Tensors, norm: Norm, o: Options) -> Tensors:
    return in_places_of(xs, torch.ops.fused_rope.norm_rope.default(*xs, *norm, *to_arguments(o)))


def rope_to_cache(xs: Tensors, norm: Norm, cache: Cache, o: Options) -> Tensor:
    q: Tensor = torch.ops.fused_rope.rope_to_cache.default(*cache, *xs, *norm, *to_arguments(o))
    return q


def _all_plain(*values: object) -> bool:
    tensors = (value for value in values if isinstance(value, Tensor))
    return not _torch_private.watched() and all(
        _torch_private.is_plain(t) and not t.is_neg() for t in tensors
    )


class NormRope(torch.autograd.Function):
    """Saves only its inputs. `direct` says whether the binding may be called as it is."""

    @staticmethod
    def forward(
        ctx: Any, direct: bool, scalars: tuple[Any, ...], o: Options, *tensors: Any
    ) -> Tensors:
        xs, norm = tensors[:2], Norm._make((*tensors[2:], *scalars))
        if direct:
            ys = _kernels.norm_rope(xs, norm, o)
        else:
            with _torch_private.below_autograd():
                ys = norm_rope(xs, norm, o)
        _autograd.save(ctx, o, *tensors)
        ctx.direct, ctx.scalars = direct, scalars
        live = [t is not None and t.requires_grad for t in tensors]
        frozen = (y for i, y in enumerate(ys) if not (live[i] or live[i + 2]))
        ctx.mark_non_differentiable(*present(tuple(frozen)))
        return ys

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        o, saved = _autograd.load(ctx)
        # The kernel's first tensor must be there, so a k that is alone takes the place of q.
        order = [i for i in (0, 1) if grads[i] is not None]
        results: list[Tensor | None] = [None] * 4
        if order:
            given, xs, weights = (
                (*(tensors[i] for i in order), None)[:2] for tensors in (grads, saved, saved[2:])
            )
            found = _backward(given, xs, Norm._make((*weights, *ctx.scalars)), o, ctx.direct)
            for place, i in enumerate(order):
                results[i], results[i + 2] = found[place], found[place + 2]
        return None, None, None, *results


def _backward(grads: Tensors, xs: Tensors, norm: Norm, o: Options, direct: bool) -> Tensors:
    if torch.is_grad_enabled() or _torch_private.transformed():
        return _fused_reference.norm_rope_backward(grads, xs, norm, o)
    if direct and _all_plain(*grads):
        return _kernels.norm_rope_backward(grads, xs, norm, o)
    results = torch.ops.fused_rope.norm_rope_backward.default(*grads, *xs, *norm, *to_arguments(o))
    return in_places_of((*xs, *norm.weights()), results)


def _differentiate(*arguments: Any) -> list[Tensor]:
    xs, norm, o = parse(arguments)
    if _torch_private.transformed() or any(is_differentiated(t) for t in o.angles()):
        return norm_rope_as_plain_operators(*arguments)
    if any(is_differentiated(t) for t in present(arguments[:4])):
        return present(NormRope.apply(False, norm[2:], o, *arguments[:4]))
    with _torch_private.below_autograd():
        return present(norm_rope(xs, norm, o))


def norm_rope_as_plain_operators(*arguments: Any) -> list[Tensor]:
    return present(_fused_reference.norm_rope(*parse(arguments)))


def _backward_as_plain_operators(*arguments: Any) -> list[Tensor]:
    return present(_fused_reference.norm_rope_backward(arguments[:2], *parse(arguments[2:])))


def _fake_norm_rope(*arguments: Any) -> list[Tensor]:
    _fused_checks.check_norm(*parse(arguments))
    return [torch.empty_like(x) for x in present(arguments[:2])]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    dxs = [torch.empty_like(x) for x in present(arguments[2:4])]
    return dxs + [weight.new_empty(weight.shape) for weight in present(arguments[4:6])]


def _fake_rope_to_cache(*arguments: Any) -> Tensor:
    _fused_checks.check_cache(*_parse_cache(arguments))
    return torch.empty_like(arguments[6])


_BACKEND = "CompositeExplicitAutograd"
library.impl("norm_rope", lambda *a: present(_kernels.norm_rope(*parse(a))), _BACKEND)
library.impl("norm_rope", _differentiate, "Autograd")
library.impl(
    "norm_rope_backward",
    lambda *a: present(_kernels.norm_rope_backward(a[:2], *parse(a[2:]))),
    _BACKEND,
)
library.impl("rope_to_cache", lambda *a: _kernels.rope_to_cache(*_parse_cache(a)), _BACKEND)
for _key in ("Batched", "FuncTorchBatchedDecomposition"):  # both kinds of vmap
    library.impl("norm_rope", norm_rope_as_plain_operators, _key)
    library.impl("norm_rope_backward", _backward_as_plain_operators, _key)
torch.library.register_fake("fused_rope::norm_rope", _fake_norm_rope, lib=library)
torch.library.register_fake("fused_rope::norm_rope_backward", _fake_backward, lib=library)
torch.library.register_fake("fused_rope::rope_to_cache", _fake_rope_to_cache, lib=library)
