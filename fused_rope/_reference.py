"""RoPE in plain tensor operations, for checked arguments. It shares no code with the kernels."""

import torch
from torch import Tensor

from . import _torch_private
from ._options import Options, Tensors, batch_and_tokens, present


def rope(xs: Tensors, o: Options) -> Tensors:
    check_values(present(xs)[0], o)
    return rope_unchecked(xs, o)


def rope_unchecked(xs: Tensors, o: Options) -> Tensors:
    """Gives NaN for a position outside the table."""
    cos, sin, padding = coefficients(present(xs)[0], o)
    return tuple(None if x is None else finish(rotate(x, cos, sin, o), x, padding, o) for x in xs)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, o: Options) -> Tensor:
    """All channels of the result, not yet rounded."""
    x = to_bshd(x, o.layout).to(cos.dtype)
    start, end = o.rotary_start, o.rotary_start + o.rotated_channels(x.shape[-1])
    # The older vmap has rules for narrow and reshape, but not for a whole slice or flatten.
    turned = x.narrow(3, start, end - start)
    adjacent_in = o.interleaved and not (o.deinterleave and o.transpose)
    adjacent_out = o.interleaved and not (o.deinterleave and not o.transpose)
    a, b = _members(turned, adjacent_in)
    per_channel = cos.shape[-1] != a.shape[-1]
    cos_a, cos_b = _members(cos, o.interleaved) if per_channel else (cos, cos)
    sin_a, sin_b = _members(sin, o.interleaved) if per_channel else (sin, sin)
    if o.transpose:
        a, b = a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    y = torch.stack((a, b), -1).reshape(turned.shape) if adjacent_out else torch.cat((a, b), -1)
    if end - start != x.shape[-1]:
        y = torch.cat((x[..., :start], y, x[..., end:]), -1)
    return y


def finish(y: Tensor, x: Tensor, padding: Tensor | None, o: Options) -> Tensor:
    """Rounds `y`, takes what is only copied from `x` itself, and gives it the layout of `x`."""
    y, original = y.to(x.dtype), to_bshd(x, o.layout)
    rotated = o.rotated_channels(x.shape[-1])
    if rotated != x.shape[-1]:
        channel = torch.arange(x.shape[-1], device=x.device) - o.rotary_start
        y = torch.where((channel >= 0) & (channel < rotated), y, original)
    if padding is not None:
        y = torch.where(padding[:, :, None, None], original, y)
    return laid_out_like(x, from_bshd(y, o.layout))


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    # A result follows the strides of its first operand. Unlike copy_, this suits every transform.
    never = torch.zeros((), dtype=torch.bool, device=x.device)
    return torch.where(never, torch.empty_like(x), y)


def _members(x: Tensor, adjacent: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if adjacent else (x[..., :half], x[..., half:])


def to_bshd(x: Tensor, layout: str) -> Tensor:
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def from_bshd(x: Tensor, layout: str) -> Tensor:
    return x[0] if layout == "thd" else x.permute(["bshd".index(axis) for axis in layout])


def coefficients(x: Tensor, o: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """cos and sin that broadcast as [B, S, H, W], and which tokens are padding, as [1, T]."""
    padding = None
    if o.cos is None or o.sin is None:
        positions, padding = token_positions(x, o)
        angles = _angles(positions, o, o.rotated_channels(x.shape[-1]))[:, :, None]
        cos, sin = angles.cos(), angles.sin()
    elif o.cos.dim() == 2:
        positions, padding = token_positions(x, o)
        inside = in_table(positions, o)
        cos, sin = (_look_up(table, positions, inside)[:, :, None] for table in (o.cos, o.sin))
    elif o.cos.dim() == len(o.layout):
        cos, sin = to_bshd(o.cos, o.layout), to_bshd(o.sin, o.layout)
    else:
        cos, sin = o.cos[:, :, None], o.sin[:, :, None]
    real = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.to(real).to(x.device), sin.to(real).to(x.device)
    if padding is not None:  # so that no NaN of an unused row reaches a gradient
        cos, sin = (t.masked_fill(padding[:, :, None, None], 0) for t in (cos, sin))
    sin_factor = -o.attention_factor if o.inverse else o.attention_factor
    return cos * o.attention_factor, sin * sin_factor, padding


def token_positions(x: Tensor, o: Options) -> tuple[Tensor, Tensor | None]:
    """Positions as [B or 1, S], with a first axis if they have several, and the padding."""
    index = torch.arange(batch_and_tokens(x, o.layout)[1], device=x.device)
    offset, padding = o.offset, None
    if o.cu_seqlens is not None:
        bounds = o.cu_seqlens.long()
        padding = (index >= bounds[-1])[None]
        # How many sequences end at or before each token. ONNX has no searchsorted.
        ends = bounds[1:].clamp(0, index.shape[0])
        marks = index.new_zeros(index.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
        sequence = marks.cumsum(0)[:-1]
        index = index - bounds[sequence]
        if isinstance(offset, Tensor) and offset.dim() == 1:
            offset = torch.cat((offset, offset.new_zeros(1)))[sequence]  # the last is for padding
    elif isinstance(offset, Tensor) and offset.dim() == 1:
        offset = offset[:, None]
    start = index if o.positions is None else o.positions.long()
    if start.dim() == 1:
        start = start[None]
    positions = start + offset
    if o.cos is not None and o.positions is not None:
        # Two huge negative numbers must not wrap round into the table.
        negative = offset < 0 if isinstance(offset, Tensor) else torch.full_like(start, offset) < 0
        positions = positions.masked_fill((start < 0) & negative & (positions >= 0), -(2**63))
    return positions, padding


def _angles(positions: Tensor, o: Options, rotary_dim: int) -> Tensor:
    device = "cpu" if positions.device.type == "mps" else positions.device  # it has no float64
    if o.inv_freq is not None:
        frequencies = o.inv_freq.to(device).double()
    else:
        assert o.base is not None
        channels = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device)
        frequencies = o.base ** (-channels / rotary_dim)
    if o.pair_axes is None:
        return positions.to(device)[..., None].double() * frequencies
    return positions.movedim(0, -1)[..., o.pair_axes].to(device).double() * frequencies


def in_table(positions: Tensor, o: Options) -> Tensor:
    assert o.cos is not None
    return (positions >= 0) & (positions < o.cos.shape[0])


def _look_up(table: Tensor, positions: Tensor, inside: Tensor) -> Tensor:
    if table.shape[0] == 0:
        table = torch.nn.functional.pad(table, (0, 0, 0, 1))
    return table[positions.masked_fill(~inside, 0)].masked_fill(~inside[..., None], torch.nan)


def check_values(x: Tensor, o: Options, slots: Tensor | None = None) -> None:
    """Raises for bad boundaries and positions, where the host can tell without waiting."""
    indices = [t for t in (o.positions, o.offset, o.cu_seqlens, slots) if isinstance(t, Tensor)]
    if torch.compiler.is_compiling() or not all(_torch_private.can_read(t) for t in indices):
        return
    batch, tokens = batch_and_tokens(x, o.layout)
    if o.cu_seqlens is not None:
        bounds = o.cu_seqlens
        if bounds[0] != 0 or bounds[-1] > tokens or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(
                f"cu_seqlens is {bounds}; expected it to start at 0, never decrease, and end at "
                f"or before the {tokens} tokens"
            )
    if o.cos is None or o.cos.dim() != 2:
        return
    rows = o.cos.shape[0]
    if not all(type(size) is int for size in (batch, tokens, rows)) or batch * tokens == 0:
        return
    if indices:
        positions, padding = token_positions(x, o)
        outside = ~in_table(positions, o) if padding is None else ~in_table(positions, o) & ~padding
        outside = outside if slots is None else outside & (slots >= 0)
        wrong = positions.expand_as(outside)[outside][:1].tolist()
    else:
        ends = (o.offset, o.offset + tokens - 1) if isinstance(o.offset, int) else ()
        wrong = [position for position in ends if not 0 <= position < rows]
    if wrong:
        raise IndexError(
            f"positions and offset give position {wrong[0]}; expected 0 to "
            f"{rows - 1}, since cos and sin have {rows} rows"
        )
