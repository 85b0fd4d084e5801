"""The operations in plain PyTorch: slow, and the standard that the kernels are tested against."""

from typing import Any

from torch import Tensor

from . import _checks, _reference
from ._options import Options as _Options

__all__ = ["rope"]


def rope(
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
) -> Any:
    """`fused_rope`, less `inplace`, on any device.

    >>> import torch
    >>> rope(torch.ones(1, 2, 1, 2), base=10_000.0)[0, :, 0]
    tensor([[ 1.0000,  1.0000],
            [-0.3012,  1.3818]])
    """
    options = _Options(
        cos, sin, inv_freq, base, positions, offset, cu_seqlens, layout,
        interleaved, rotary_dim, rotary_start, attention_factor, inverse,
    )  # fmt: skip
    ys = _reference.rope(xs, _checks.check(xs, options))
    return ys[0] if len(ys) == 1 else ys
