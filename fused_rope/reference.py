"""The operations in plain PyTorch: slow, and the standard that the kernels are tested against."""

import inspect
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ._core import Cache, Call, Norm, Options, Tensors, checks, defaults, present, reference
from ._functional import Keywords, as_outputs, fused_rope

__all__ = ["norm_rope", "rope", "rope_to_cache"]


def rope(*xs: Tensor | None, out: Any = None, **keywords: Unpack[Keywords]) -> Any:
    """`fused_rope`, less `inplace`, on any device.

    >>> import torch
    >>> rope(torch.ones(1, 2, 1, 2), base=10_000.0)[0, :, 0]
    tensor([[ 1.0000,  1.0000],
            [-0.3012,  1.3818]])
    """
    ys = _run(Call(xs, _options(keywords, xs), out=None if out is None else as_outputs(out)))
    return ys[0] if len(ys) == 1 else ys


_PARAMETERS = [p for p in inspect.signature(fused_rope).parameters.values() if p.name != "inplace"]
rope.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]  # for help()


def norm_rope(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    out: Any = None,
    **rope: Unpack[Keywords],
) -> Any:
    """`fused_norm_rope` on any device."""
    norm = Norm(q_weight, k_weight, True, eps, weight_offset, across_heads)  # type: ignore[arg-type]
    outputs = None if out is None else as_outputs(out)
    return _run(Call((q, k), _options(rope, (q, k)), norm, out=outputs))


def rope_to_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    norm: bool | str | None = None,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    v_weight: Tensor | None = None,
    q_nope: Tensor | None = None,
    out: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    **rope: Unpack[Keywords],
) -> Tensor:
    """`fused_rope_to_cache` on any device."""
    cache = Cache(v, k_cache, v_cache, slots, k_scale, v_scale, v_weight, q_nope, q_scale)  # type: ignore[arg-type]
    if rope.get("offset") is None:
        rope["offset"], o = 0, _options(rope, ())
        if o.positions is None and o.cu_seqlens is None:
            defaults.check_needs_no_positions(q, o.cos, o.rotary_dim, o.rotary_start)
    weights = Norm(*defaults.cache_norm(q_weight, k_weight, norm, eps, weight_offset, across_heads))
    outputs = None if out is None else (out,)
    return present(_run(Call((q, k), _options(rope, (q, k, v)), weights, cache, outputs)))[0]


def _run(call: Call) -> Tensors:
    checks.check_no_derivatives(call)
    call = checks.check_call(call)
    checks.check_values(call.xs, call.o, call.cache)
    return reference.run(call)


_PUBLIC_OPTIONS = tuple(Keywords.__annotations__)


def _options(given: Keywords, xs: Tensors) -> Options:
    for name in given:
        if name not in _PUBLIC_OPTIONS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    fields: dict[str, Any] = {"layout": None, **given}
    return Options(*defaults.with_layout(Options(**fields), xs))
