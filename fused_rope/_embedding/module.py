"""`RotaryEmbedding`: a model's RoPE settings, as a module with no state."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._core import Layout, defaults, route
from .._functional import as_outputs, rope_with_out
from .config import module_arguments
from .plan import as_seq_len, make_plan
from .version_1 import arguments_of

Self = TypeVar("Self", bound="RotaryEmbedding")


class _Keywords(TypedDict, total=False):
    positions: Tensor | None
    offset: int | Tensor
    cu_seqlens: Tensor | None
    seq_len: int | Tensor | None
    inplace: bool
    out: Tensor | Sequence[Tensor | None] | None


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys with a model's frequencies, exactly at any position.

    There is no table, no maximum length and no state: the `state_dict` is empty, and no cast,
    meta initialisation or earlier call changes a result.

    Args:
        head_dim: D, the size of the tensors' last axis.
        base: by default `scaling["rope_theta"]`, or else 10000.
        rotary_dim: R, the number of rotated channels. By default it follows from
            `scaling["partial_rotary_factor"]`, or else is all from `rotary_start` on.
        rotary_start, interleaved, layout: as in `fused_rope`.
        scaling: a Hugging Face `rope_parameters` dict.
        max_position_embeddings: feeds the recipes that need it, and is never a limit.

    All but the last two can be read back as attributes, as the module has resolved them.

    >>> rope = RotaryEmbedding(64, base=500_000.0)
    >>> q, k = rope(torch.randn(1, 5, 8, 64), torch.randn(1, 5, 2, 64), offset=100)
    """

    def __init__(
        self,
        head_dim: int,
        *,
        base: float | None = None,
        rotary_dim: int | None = None,
        rotary_start: int = 0,
        interleaved: bool = False,
        layout: Layout | None = None,
        scaling: Mapping[str, Any] | None = None,
        max_position_embeddings: int | None = None,
    ) -> None:
        super().__init__()
        self._arguments: dict[str, Any] = dict(  # noqa: C408
            head_dim=head_dim, base=base, rotary_dim=rotary_dim, rotary_start=rotary_start,
            interleaved=interleaved, layout=layout, scaling=scaling,
            max_position_embeddings=max_position_embeddings,
        )  # fmt: skip
        self._plan = make_plan(**self._arguments)
        if scaling is not None:  # copied, since the caller may go on to change it
            lists = {key: list(value) for key, value in scaling.items() if isinstance(value, list)}
            self._arguments["scaling"] = {**scaling, **lists}

    @property
    def head_dim(self) -> int:
        return self._plan.head_dim

    @property
    def base(self) -> float:
        return self._plan.base

    @property
    def rotary_dim(self) -> int:
        return self._plan.options.rotated_channels(self.head_dim)

    @property
    def rotary_start(self) -> int:
        return self._plan.options.rotary_start

    @property
    def interleaved(self) -> bool:
        return self._plan.options.interleaved

    @property
    def layout(self) -> Layout:
        return self._plan.layout

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the constructor's arguments, and nothing that is computed from them."""
        return {name: value for name, value in super().__getstate__().items() if name != "_plan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_plan" in state:
            self._arguments = arguments_of(state["_plan"])
        self._plan = make_plan(**self._arguments)

    @classmethod
    def from_config(
        cls: type[Self], config: Any, *, layer_type: str | None = None, **overrides: Any
    ) -> Self:
        """The module for a transformers or diffusers config, a dict, or a `config.json`'s path.

        `layer_type` says which layers are meant where they differ. `overrides` are arguments of
        the constructor and win over the config; `layout` is never inferred. Nothing is guessed:
        what cannot be honoured, or is not settled by the config and its type, is a `ValueError`.

        >>> config = {"model_type": "llama", "head_dim": 128, "rope_theta": 500_000}
        >>> rope = RotaryEmbedding.from_config(config, layout="bhsd")
        """
        return cls(**module_arguments(config, layer_type, overrides))

    @overload
    def forward(self, x: Tensor, /, **keywords: Unpack[_Keywords]) -> Tensor: ...
    @overload
    def forward(
        self, q: Tensor, k: Tensor, /, **keywords: Unpack[_Keywords]
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, /, **keywords: Unpack[_Keywords]
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    @overload
    def forward(self, *xs: Tensor | None, **keywords: Unpack[_Keywords]) -> Any: ...
    def forward(
        self,
        *xs: Tensor | None,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        seq_len: int | Tensor | None = None,
        inplace: bool = False,
        out: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Any:
        """Rotates one to three tensors, as `fused_rope` does.

        `positions` may be floating point, and then get a gradient if they need one. Multi-axis ones
        are `[axes, B, S]`, or `[axes, 1, T]`. The recipes that depend on length, `dynamic` and
        `longrope`, need `seq_len`: the length that the whole request may reach. Only with no
        positions, offset or `cu_seqlens` is it the call's own by default.
        """
        options = self._plan.options_for(xs, positions, offset, cu_seqlens, seq_len)
        if out is None:
            ys = route.rope(xs, options, inplace)
        else:
            ys = rope_with_out(xs, options, inplace, out)
        return ys[0] if len(ys) == 1 else ys

    if TYPE_CHECKING:
        __call__ = forward

    def norm_rope(
        self,
        q: Tensor,
        k: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        seq_len: int | Tensor | None = None,
        eps: float | None = 1e-6,
        weight_offset: float = 0.0,
        across_heads: bool = False,
        out: Sequence[Tensor | None] | None = None,
    ) -> tuple[Tensor, Any]:
        """`fused_norm_rope`, with this module's rotation.

        >>> q, k, weight = torch.randn(1, 5, 8, 64), torch.randn(1, 5, 2, 64), torch.ones(64)
        >>> q, k = RotaryEmbedding(64).norm_rope(q, k, weight, weight, offset=100)
        """
        options = self._plan.options_for((q, k), positions, offset, cu_seqlens, seq_len, "qk")
        norm = (q_weight, k_weight, True, eps, weight_offset, across_heads, None)
        if out is not None:
            return route.norm_rope((q, k), norm, options, as_outputs(out))  # type: ignore[no-any-return]
        return route.norm_rope((q, k), norm, options)  # type: ignore[no-any-return]

    def rope_to_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor | None,
        slots: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_len: int | Tensor | None = None,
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
    ) -> Tensor:
        """`fused_rope_to_cache`, with this module's rotation."""
        plan = self._plan
        if offset is None:
            offset = 0
            if positions is None and cu_seqlens is None:
                defaults.check_needs_no_positions(q, None, plan.options.rotary_dim, 0)
        elif plan.long_context is not None and seq_len is None:
            # Even at an offset of 0, since later calls will read these keys.
            plan.refuse_missing_length("rope_to_cache")
        new_q: Tensor = route.rope_to_cache(
            (q, k),
            defaults.cache_norm(q_weight, k_weight, norm, eps, weight_offset, across_heads),
            (v, k_cache, v_cache, slots, k_scale, v_scale, v_weight, q_nope, q_scale, None),
            plan.options_for((q, k), positions, offset, cu_seqlens, seq_len, "qk"),
            () if out is None else (out,),
        )
        return new_q

    def frequencies(self, seq_len: int | Tensor | None = None) -> tuple[Tensor, float]:
        """Radians per position for each pair, as float64 `[R/2]`, and the attention factor.

        The recipes that depend on length need `seq_len`. The tensor is new, and on the CPU unless
        `seq_len` is a tensor that is elsewhere.
        """
        plan = self._plan
        like = seq_len if isinstance(seq_len, Tensor) else torch.empty(0, device="cpu")
        if seq_len is None:
            plan.refuse_missing_length("frequencies()")
        else:
            seq_len = as_seq_len(seq_len, like.device)
        return plan.inv_freq_at(seq_len, like).clone(), plan.attention_factor_at(seq_len)

    def tables(
        self,
        positions: Tensor,
        *,
        dtype: torch.dtype = torch.float32,
        seq_len: int | Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """cos and sin, `[..., R/2]` for `positions` of `[...]`, with the attention factor applied.

        Positions may be fractional. Multi-axis ones, `[axes, B, S]`, give `[B, S, R/2]`. The
        recipes that depend on length need `seq_len`, which may be a tensor of the positions' dtype.

        >>> cos, sin = RotaryEmbedding(64).tables(torch.arange(2048), dtype=torch.bfloat16)
        """
        if not isinstance(positions, Tensor):
            raise TypeError(f"positions is a {type(positions).__name__}; expected a tensor")
        if positions.dtype == torch.bool or positions.is_complex():
            raise TypeError(f"positions has dtype {positions.dtype}; expected integers or floats")
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}; expected a floating-point dtype")
        plan = self._plan
        if seq_len is None:
            plan.refuse_missing_length("tables()")
        else:
            seq_len = as_seq_len(seq_len, positions.device, positions.dtype)
        angles = plan.angles(positions, seq_len)
        factor = plan.attention_factor_at(seq_len)
        return (angles.cos() * factor).to(dtype), (angles.sin() * factor).to(dtype)

    def extra_repr(self) -> str:
        names = ("head_dim", "base", "rotary_dim", "rotary_start", "interleaved", "layout")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{settings}, rope_type={self._plan.rope_type!r}"

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast comes here. Get ready for the new device; ignore the dtype."""
        plan = self._plan
        moved = fn(torch.empty(0, device="cpu"))
        for constant in (plan.inv_freq, plan.long_terms, plan.pair_axes):
            constant.beside(moved)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
