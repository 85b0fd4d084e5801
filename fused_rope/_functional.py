"""The three operations, as users call them.

Each lists the fields of Options in a plain tuple. Making the record itself, or passing the fields
by name, would add several per cent to the time of a one-token call.
"""

from collections.abc import Sequence
from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from ._core import Layout, Tensors, defaults, route

# Looked up once, which saves a little of every call.
_rope, _norm_rope, _rope_to_cache = route.rope, route.norm_rope, route.rope_to_cache
_cache_norm = defaults.cache_norm


class Keywords(TypedDict, total=False):
    """The options that the functions share, for type checkers."""

    cos: Tensor | None
    sin: Tensor | None
    inv_freq: Tensor | None
    base: float | None
    positions: Tensor | None
    offset: int | Tensor
    cu_seqlens: Tensor | None
    layout: Layout | None
    interleaved: bool
    rotary_dim: int | None
    rotary_start: int
    attention_factor: float
    inverse: bool


class _Keywords(Keywords, total=False):
    inplace: bool
    out: Tensor | Sequence[Tensor | None] | None


@overload
def fused_rope(x: Tensor, /, **keywords: Unpack[_Keywords]) -> Tensor: ...
@overload
def fused_rope(q: Tensor, k: Tensor, /, **keywords: Unpack[_Keywords]) -> tuple[Tensor, Tensor]: ...
@overload
def fused_rope(
    q: Tensor, k: Tensor, v: Tensor, /, **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def fused_rope(*xs: Tensor | None, **keywords: Unpack[_Keywords]) -> Any: ...
def fused_rope(
    *xs: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    inv_freq: Tensor | None = None,
    base: float | None = None,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    layout: Layout | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    attention_factor: float = 1.0,
    inverse: bool = False,
    inplace: bool = False,
    out: Tensor | Sequence[Tensor | None] | None = None,
) -> Any:
    """Applies rotary position embedding to one, two or three tensors in one launch.

    B is batch, S sequence, T packed tokens, H heads, D head size and R the rotated channels.

    >>> import torch
    >>> q, k = torch.randn(2, 16, 32, 128), torch.randn(2, 16, 8, 128)
    >>> q, k = fused_rope(q, k, base=500_000.0)

    Args:
        xs: Tensors that differ only in H, with any strides. `None` after the first stays `None`.
        cos, sin: Tables: `[P, W]` with a row per position, `[B or 1, S, W]` with a row per token,
            or of the tensors' rank and broadcast against them. W is R/2 or R.
        inv_freq: `[R/2]`, float32 or float64. The angle is position * inv_freq[j].
        base: The angle is position * base ** (-2j / R). Give one of base, inv_freq and the tables.
        positions: int32 or int64, `[S]`, `[1, S]`, `[B, S]` or `[T]`. By default, a token's index.
        offset: Added to the positions: an int, or a tensor that is 0-d or has one per sequence.
        cu_seqlens: `[N + 1]` boundaries of packed sequences, for "thd". Later tokens are copied.
        layout: The axes: "bshd", "sbhd", "bhsd" or "thd". Left out, it is "bshd", or an error for
            a tensor that has the strides of `transpose(1, 2)`.
        interleaved: Pair channels (2j, 2j + 1) rather than (j, j + R/2).
        rotary_dim: R. By default, all channels from `rotary_start` on. The others are copied. With
            0, no angles are needed.
        rotary_start: The first rotated channel.
        attention_factor: Multiplies cos and sin.
        inverse: Negates sin.
        inplace: Write into the inputs and return them.
        out: Write into these and return them: for each input, a tensor like it with any strides.
            There are then no gradients.

    Returns:
        A tensor for one input, and a tuple for more.
    """
    options = (
        cos, sin, inv_freq, base, positions, offset, cu_seqlens, layout,
        interleaved, rotary_dim, rotary_start, attention_factor, inverse, None, False, False,
    )  # fmt: skip
    ys = _rope(xs, options, inplace) if out is None else rope_with_out(xs, options, inplace, out)
    return ys[0] if len(ys) == 1 else ys


def rope_with_out(xs: Tensors, options: tuple[Any, ...], inplace: bool, out: object) -> Any:
    if inplace is not False:
        raise ValueError(f"out was given with inplace={inplace!r}; expected only one of them")
    return route.rope(xs, options, False, as_outputs(out))


def as_outputs(out: object) -> Tensors:
    return tuple(out) if isinstance(out, (tuple, list)) else (out,)  # type: ignore[return-value]


def fused_norm_rope(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    inv_freq: Tensor | None = None,
    base: float | None = None,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    layout: Layout | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    attention_factor: float = 1.0,
    inverse: bool = False,
    out: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, Any]:
    """RMSNorm over each head of q and k, then `fused_rope`, in one pass with one rounding.

    A head becomes `x / sqrt(mean(x²) + eps) * (weight_offset + weight)` and is then rotated.
    Gradients reach q, k and both weights. Heads may have up to 512 channels.

    >>> import torch
    >>> q, k, weight = torch.randn(2, 16, 32, 128), torch.randn(2, 16, 8, 128), torch.ones(128)
    >>> q, k = fused_norm_rope(q, k, weight, weight, base=1e6)

    Args:
        q, k: As for `fused_rope`, which also describes the other keywords. k may be None.
        q_weight, k_weight: `[D]` in any float dtype, or None for a factor of 1.
        eps: None means what it does to `torch.nn.RMSNorm`.
        weight_offset: 1.0 for models that store their weights less one, such as Gemma.
        across_heads: One norm covers all H * D channels of a token, up to 16,384, and a weight is
            `[H * D]`.
        out: A tensor for q and one for k, which may be q and k themselves.

    Returns:
        q and k.
    """
    options = (
        cos, sin, inv_freq, base, positions, offset, cu_seqlens, layout,
        interleaved, rotary_dim, rotary_start, attention_factor, inverse, None, False, False,
    )  # fmt: skip
    norm = (q_weight, k_weight, True, eps, weight_offset, across_heads, None)
    if out is not None:
        return _norm_rope((q, k), norm, options, as_outputs(out))  # type: ignore[no-any-return]
    return _norm_rope((q, k), norm, options)  # type: ignore[no-any-return]


def fused_rope_to_cache(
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
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    inv_freq: Tensor | None = None,
    base: float | None = None,
    positions: Tensor | None = None,
    offset: int | Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: Layout | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    attention_factor: float = 1.0,
    inverse: bool = False,
) -> Tensor:
    """One inference step in one launch: normalises, rotates and quantises, and caches k and v.

    >>> import torch
    >>> q, k, v = torch.randn(2, 1, 32, 128), torch.randn(2, 1, 8, 128), torch.randn(2, 1, 8, 128)
    >>> k_cache, v_cache = torch.zeros(2, 10, 16, 8, 128)
    >>> slots, lengths = torch.tensor([[5], [39]]), torch.tensor([5, 7])
    >>> q = fused_rope_to_cache(q, k, v, k_cache, v_cache, slots, base=1e6, offset=lengths)

    Args:
        q, k, v: As for `fused_rope`, which also describes the other keywords. They are left
            unchanged, and must not require grad. v is not rotated, and may have its own head size.
            It may be None, with its cache.
        k_cache, v_cache: `[blocks, block_size, H, D]` with any strides, in the tensors' dtype,
            float8_e4m3fn, float8_e5m2 or float8_e4m3fnuz.
        slots: `[B, S]` or `[T]`. A token goes to block `slot // block_size`, row
            `slot % block_size`. A negative slot stores nothing, and its q is copied.
        positions, offset, cu_seqlens: Slots do not imply positions, so give at least one of these,
            unless the tables have a row for each token or nothing rotates.
        q_weight, k_weight, eps, weight_offset, across_heads: As for `fused_norm_rope`.
        v_weight: `[D]` of v, which is normalised for each head even with `across_heads`.
        norm: The tensors to normalise, such as "k" or "qkv". True is "qk". By default they are
            those that have a weight, but it must be given if only one of q and k has.
        q_nope: Like q but for its head size. It is neither normalised nor rotated.
        out: Where the result goes, in q's dtype or a float8. It may be q.
        q_scale, k_scale, v_scale: A number, or float32 of one element or `[H]`. A float8 `out` or
            cache holds `value / scale`, saturating.

    Returns:
        The new q, or with `q_nope`, `cat((q_nope, q), -1)`.
    """
    if offset is None:
        offset = 0
        if positions is None and cu_seqlens is None:
            defaults.check_needs_no_positions(q, cos, rotary_dim, rotary_start)
    options = (
        cos, sin, inv_freq, base, positions, offset, cu_seqlens, layout,
        interleaved, rotary_dim, rotary_start, attention_factor, inverse, None, False, False,
    )  # fmt: skip
    new_q: Tensor = _rope_to_cache(
        (q, k),
        _cache_norm(q_weight, k_weight, norm, eps, weight_offset, across_heads),
        (v, k_cache, v_cache, slots, k_scale, v_scale, v_weight, q_nope, q_scale, None),
        options,
        () if out is None else (out,),
    )
    return new_q
