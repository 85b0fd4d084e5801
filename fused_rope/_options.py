"""The options of a call, which travel together from the public functions to the kernels."""

from typing import NamedTuple

from torch import Tensor

Tensors = tuple[Tensor | None, ...]

LAYOUTS = ("bshd", "sbhd", "bhsd", "thd")


class Options(NamedTuple):
    """The keywords of `fused_rope`. csrc/python/arguments.h reads them in this order."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    inv_freq: Tensor | None = None
    base: float | None = None
    positions: Tensor | None = None
    offset: int | Tensor = 0
    cu_seqlens: Tensor | None = None
    layout: str = "bshd"
    interleaved: bool = False
    rotary_dim: int | None = None
    rotary_start: int = 0
    attention_factor: float = 1.0
    inverse: bool = False
    # The rest are for this package's own use.
    # [R/2]: the axis of rank-3 `positions` that each pair follows. Only with `inv_freq`.
    pair_axes: Tensor | None = None
    # With `interleaved`, out of place: the result holds the pairs as two halves.
    deinterleave: bool = False
    # Applies the transposed map, which is the backward pass.
    transpose: bool = False

    def tensors(self) -> dict[str, Tensor]:
        return {n: v for n, v in zip(self._fields, self, strict=True) if isinstance(v, Tensor)}

    def angles(self) -> list[Tensor]:
        """The tensors that can have a gradient."""
        return [t for t in (self.cos, self.sin, self.inv_freq) if t is not None]

    def rotated_channels(self, head_dim: int) -> int:
        return head_dim - self.rotary_start if self.rotary_dim is None else self.rotary_dim


class Norm(NamedTuple):
    """The RMSNorm before the rotation. csrc/python/fused_arguments.h reads this and Cache."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    always: bool | None  # None: normalise the tensors that have a weight
    eps: float
    weight_offset: float

    def weights(self) -> Tensors:
        return self.q_weight, self.k_weight


class Cache(NamedTuple):
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


def batch_and_tokens(x: Tensor, layout: str) -> tuple[int, int]:
    """Packed tokens count as a batch of one."""
    if layout == "thd":
        return 1, x.shape[0]
    return x.shape[layout.index("b")], x.shape[layout.index("s")]


def present(xs: Tensors) -> list[Tensor]:
    return [x for x in xs if x is not None]


def in_places_of(xs: Tensors, ys: list[Tensor]) -> Tensors:
    """Undoes `present`."""
    remaining = iter(ys)
    return tuple(None if x is None else next(remaining) for x in xs)
