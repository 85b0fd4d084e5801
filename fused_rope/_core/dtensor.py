"""Rotates DTensors shard by shard. Each rank takes its part of the angles and positions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import checks, reference
from .options import Norm, Options, Tensors, batch_and_tokens, in_places_of, present


def any_distributed(*tensors: Tensor) -> bool:
    # Importing DTensor is slow, and some builds of torch cannot. The test of the type spares
    # compiled code a guard on the attribute of each plain tensor.
    return any(type(t) is not Tensor and hasattr(t, "device_mesh") for t in tensors)


def on_shards(
    function: Callable[..., Tensors], xs: Tensors, o: Options, weights: Tensors = ()
) -> Tensors:
    """Applies function(xs, options, *weights) to the local parts of checked DTensors."""
    from torch.distributed.tensor import DTensor

    tensors: list[Any] = present(xs)
    for i, x in enumerate(tensors):
        _check_placements(f"xs[{i}]", x)
    first = tensors[0]
    checks.check_values(xs, o)
    if any((x.device_mesh, x.placements) != (first.device_mesh, first.placements) for x in tensors):
        return tuple(
            None if x is None else on_shards(function, (x,), o, weights[i : i + 1])[0]
            for i, x in enumerate(xs)
        )
    shards = function(
        in_places_of(xs, [x.to_local() for x in tensors]),
        _local_options(first, o),
        *(None if w is None else _local_part(w, [], first, list(o.layout)) for w in weights),
    )
    ys: list[Tensor] = [
        DTensor.from_local(
            y, x.device_mesh, x.placements, shape=x.shape, stride=torch.empty_like(x).stride()
        )
        for x, y in zip(tensors, present(shards), strict=True)
    ]
    return in_places_of(xs, ys)


def _check_placements(name: str, x: Any) -> None:
    if not any_distributed(x):
        raise TypeError(f"{name} is a plain tensor beside a DTensor; expected a DTensor")
    for placement in x.placements:
        if placement.is_partial() or getattr(placement, "dim", None) in (-1, x.dim() - 1):
            raise ValueError(
                f"{name} has placements {x.placements}; expected it replicated, or sharded over "
                "batch, heads or sequence but not over channels"
            )


def norm_on_shards(
    norm_rope: Callable[..., Tensors], xs: Tensors, norm: Norm, o: Options
) -> Tensors:
    for name, x in zip("qk", xs, strict=True):
        placements = getattr(x, "placements", ())
        if norm.across_heads and any(p.is_shard(o.layout.index("h")) for p in placements):
            raise ValueError(
                f"{name} is sharded over heads; expected each rank to have all of them, for a norm "
                "across heads"
            )

    def on_shard(shards: Tensors, local: Options, *weights: Tensor | None) -> Tensors:
        # Tensors that are sharded differently come one at a time.
        return norm_rope((*shards, None)[:2], (*(*weights, None)[:2], *norm[2:]), local)

    return on_shards(on_shard, xs, o, norm.weights())


def _local_options(x: Any, o: Options) -> Options:
    layout = list(o.layout.replace("t", "s"))  # torch.compile cannot index a str
    tokens = batch_and_tokens(x, o.layout)[1]

    def local(tensor: Any, axes: Iterable[str] = ()) -> Any:
        return _local_part(tensor, list(axes), x, layout) if isinstance(tensor, Tensor) else tensor

    table_axes = []
    if o.cos is not None and o.cos.dim() > 2:
        table_axes = layout if o.cos.dim() == len(layout) else list("bsd")
    positions, cu_seqlens = o.positions, local(o.cu_seqlens)
    offset = local(o.offset, "b" if cu_seqlens is None else "")
    cut = any(layout[p.dim] == "s" for p in x.placements if not p.is_replicate())
    if positions is not None:
        positions = local(positions, list("abs")[-positions.dim() :])
    elif cut and not table_axes:
        positions = local(torch.arange(tokens, device=x.device), "s")
        if cu_seqlens is not None:
            # Sequences are clipped to the shard, and one that began earlier gets an offset.
            # Clipping would hide a bad boundary from the kernel.
            cu_seqlens, start = reference.boundaries(cu_seqlens, tokens), positions[:1].sum()
            offset = offset + (start - cu_seqlens[:-1]).clamp(min=0)
            cu_seqlens = (cu_seqlens - start).clamp(0, positions.shape[0])
            positions = None
    return o._replace(
        cos=local(o.cos, table_axes),
        sin=local(o.sin, table_axes),
        inv_freq=local(o.inv_freq),
        pair_axes=local(o.pair_axes),
        positions=positions,
        offset=offset,
        cu_seqlens=cu_seqlens,
    )


def _local_part(tensor: Any, axes: list[str], x: Any, layout: list[str]) -> Tensor:
    """The part of `tensor`, whose axes are named by `axes`, that goes with this rank's `x`."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = x.device_mesh
    placements: list[Any] = []
    grad_placements: list[Any] = []
    for placement in x.placements:
        name = "" if placement.is_replicate() else layout[placement.dim]
        axis = axes.index(name) if name in axes[: tensor.dim()] else -1
        if axis >= 0 and tensor.shape[axis] == x.shape[placement.dim]:
            if not isinstance(placement, Shard):
                raise ValueError(f"the placement {placement} is not supported here; expected Shard")
            placements.append(Shard(axis))
            grad_placements.append(Shard(axis))
        else:
            placements.append(Replicate())
            grad_placements.append(Replicate() if placement.is_replicate() else Partial())
    if not any_distributed(tensor):
        if not tensor.requires_grad and all(p.is_replicate() for p in placements):
            return tensor  # type: ignore[no-any-return]
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    part: Tensor = tensor.redistribute(mesh, placements).to_local(grad_placements=grad_placements)
    return part
