"""The main public function."""

from typing import Any, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from ._route import rope as _rope


class _Keywords(TypedDict, total=False):
    cos: Tensor | None
    sin: Tensor | None
    inv_freq: Tensor | None
    base: float | None
    positions: Tensor | None
    offset: int | Tensor
    cu_seqlens: Tensor | None
    layout: str
    interleaved: bool
    rotary_dim: int | None
    rotary_start: int
    attention_factor: float
    inverse: bool
    inplace: bool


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
    layout: str = "bshd",
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rotary_start: int = 0,
    attention_factor: float = 1.0,
    inverse: bool = False,
    inplace: bool = False,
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
        layout: The axes: "bshd", "sbhd", "bhsd" or "thd". A wrong one cannot be detected.
        interleaved: Pair channels (2j, 2j + 1) rather than (j, j + R/2).
        rotary_dim: R. By default, all channels from `rotary_start` on. The others are copied.
        rotary_start: The first rotated channel.
        attention_factor: Multiplies cos and sin.
        inverse: Negates sin.
        inplace: Write into the inputs and return them.

    Returns:
        A tensor for one input, and a tuple for more.
    """
    options = (
        cos, sin, inv_freq, base, positions, offset, cu_seqlens, layout,
        interleaved, rotary_dim, rotary_start, attention_factor, inverse, None, False, False,
    )  # fmt: skip
    ys = _rope(xs, options, inplace)
    return ys[0] if len(ys) == 1 else ys
