"""The records in which a call's arguments travel from the public functions to the kernels.

The extension reads the fields of Options, Norm and Cache by position. native.py checks that it
expects the same ones.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

Tensors = tuple[Tensor | None, ...]

Layout = Literal["bshd", "sbhd", "bhsd", "thd"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

# The options as the operators declare them. Saved programs hold these, so a new field of any record
# goes into ADDED_PARAMETERS instead: at the end, and with a default, as in "float scale=1.0".
PARAMETERS = (
    "Tensor? cos, Tensor? sin, Tensor? inv_freq, float? base, Tensor? positions, SymInt offset, "
    "Tensor? offsets, Tensor? cu_seqlens, str layout, bool interleaved, SymInt? rotary_dim, "
    "SymInt rotary_start, float attention_factor, bool inverse, Tensor? pair_axes, "
    "bool deinterleave, bool transpose"
)
ADDED_PARAMETERS: tuple[str, ...] = (
    "bool across_heads=False",
    "bool q_frozen=False",
    "bool k_frozen=False",
    "str? named=None",
    "Tensor? v_weight=None",
    "Tensor? q_nope=None",
    "Tensor? q_scale=None",
    "ScalarType? out_dtype=None",
    "float q_scale_number=1.0",
    "float k_scale_number=1.0",
    "float v_scale_number=1.0",
)
# A schema has no unions. So each of these fields is two parameters: for a number, and for a tensor.
UNIONS = {
    "offset": ("offset", "offsets"),
    **{name: (f"{name}_number", name) for name in ("q_scale", "k_scale", "v_scale")},
}


class Options(NamedTuple):
    """The keywords of `fused_rope`, which describes them."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    inv_freq: Tensor | None = None
    base: float | None = None
    positions: Tensor | None = None
    offset: int | Tensor = 0
    cu_seqlens: Tensor | None = None
    layout: Layout = "bshd"  # the public functions pass None on for route.py to settle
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

    def has_angles(self) -> bool:
        return self.base is not None or len(self.angles()) > 0  # torch 2.11 cannot trace bool()

    def rotated_channels(self, head_dim: int) -> int:
        return head_dim - self.rotary_start if self.rotary_dim is None else self.rotary_dim


class Norm(NamedTuple):
    """The RMSNorm before the rotation."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    norm: bool | None  # None: normalise the tensors that are named, or else that have a weight
    eps: float
    weight_offset: float
    across_heads: bool = False
    named: str | None = None  # the cache step's `norm`, if that is a string

    def weights(self) -> Tensors:
        return self.q_weight, self.k_weight

    def applies(self, name: str, weight: Tensor | None) -> bool:
        """Whether "q", "k" or "v" is normalised, given its weight."""
        if self.named is not None:
            return name in self.named
        return weight is not None if self.norm is None else self.norm and name != "v"


class Frozen(NamedTuple):
    """The norm's weights that need no gradient."""

    q_frozen: bool = False
    k_frozen: bool = False


Scale = Tensor | float | None


class Cache(NamedTuple):
    """The further arguments of `fused_rope_to_cache`, which describes them.

    An operator always has a v and its cache. For a step without, they have no heads.
    """

    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Scale = None
    v_scale: Scale = None
    v_weight: Tensor | None = None
    q_nope: Tensor | None = None
    q_scale: Scale = None
    out_dtype: torch.dtype | None = None  # of a new result that is to be copied to `out`

    def inputs(self, xs: Tensors) -> Tensors:
        return *xs, self.v, self.q_nope

    def for_copy_to(self, out: Tensors | None) -> "Cache":
        return self if out is None else self._replace(out_dtype=present(out)[0].dtype)

    def result_shape(self, q: Tensor) -> list[int]:
        return [*q.shape[:-1], q.shape[-1] + (0 if self.q_nope is None else self.q_nope.shape[-1])]

    def new_result(self, q: Tensor) -> Tensor:
        if self.q_nope is None and self.out_dtype is None:
            return torch.empty_like(q)
        return q.new_empty(self.result_shape(q), dtype=self.out_dtype)


class Call(NamedTuple):
    """A whole call. The records that it has say which operation it is."""

    xs: Tensors
    o: Options
    norm: Norm | None = None
    cache: Cache | None = None  # only with a norm, though that may apply to no tensor
    out: Tensors | None = None  # None asks for new results. In place, it is `xs`
    grads: Tensors | None = None  # those of the norm's results, which ask for its backward pass
    frozen: Frozen | None = None  # only with `grads`

    def tensors(self) -> list[Tensor]:
        return [x for record in self if record is not None for x in record if isinstance(x, Tensor)]

    def trained_weights(self) -> Tensors:
        """For a backward pass: the norm's weights, with None for one that is frozen."""
        assert self.norm is not None and self.frozen is not None
        return tuple(
            None if f else w for w, f in zip(self.norm.weights(), self.frozen, strict=True)
        )


def batch_and_tokens(x: Tensor, layout: str) -> tuple[int, int]:
    """Packed tokens count as a batch of one."""
    if layout == "thd":
        return 1, x.shape[0]
    return x.shape[layout.index("b")], x.shape[layout.index("s")]


def present(xs: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in xs if x is not None]


def in_places_of(xs: Tensors, ys: Sequence[Tensor | None]) -> Tensors:
    """Undoes `present`."""
    remaining = iter(ys)
    return tuple(None if x is None else next(remaining) for x in xs)
