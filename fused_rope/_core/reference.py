"""The operations in plain PyTorch, for checked arguments. They share no code with the kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .handover import announce_write
from .options import Cache, Call, Norm, Options, Scale, Tensors, batch_and_tokens, present
from .torch_private import known


def rope(xs: Tensors, o: Options, skipped: Tensor | None = None) -> Tensors:
    """The positions of the `skipped` tokens, `[B, S]`, may be outside the table."""
    if are_empty(xs):
        zero = sum(t[:0].sum() for t in o.angles())  # so that the angles still get a gradient
        return tuple(None if x is None else laid_out_like(x, x + zero) for x in xs)
    cos, sin, padding = coefficients(present(xs)[0], o, skipped)
    return tuple(None if x is None else finish(rotate(x, cos, sin, o), x, padding, o) for x in xs)


def run(call: Call, rope: Callable[[Tensors, Options], Tensors] = rope) -> Tensors:
    """Any of the operations. Export gives its own `rope`, for all but the cache step."""
    xs, o, norm, c, out, grads, _ = call
    if norm is None:
        return write_back(out, rope(xs, o))
    if grads is not None:
        return norm_rope_backward(grads, xs, norm, call.trained_weights(), o)
    if c is None:
        ys = rope(rms_norm(xs, norm, o.layout), o)
        return write_back(out, tuple(_rounded(y, x) for x, y in zip(xs, ys, strict=True)))
    if are_empty(c.inputs(xs)):
        return out or (c.new_result(present(xs)[0]),)
    q, *rows = rope_for_cache(call._replace(cache=c.for_copy_to(out)))
    store(rows, c, o)
    return write_back(out, (q,))


def write_back(out: Tensors | None, ys: Tensors) -> Tensors:
    """A call's results: `ys` themselves, or their copies in `out` if it has one."""
    if out is None:
        return ys
    announce_write(present(out), by_operator=False)
    had_grad = [x.requires_grad for x in present(out)]
    for x, y, had in zip(present(out), present(ys), had_grad, strict=True):
        # If an earlier write has just given its base a gradient, torch takes x for a leaf.
        (x[...] if x.requires_grad and not had else x).copy_(y)
    return out


def are_empty(xs: Tensors) -> bool:
    """Such a call reads no position or slot. Its other sizes may be too large to work through."""
    sizes = [x.numel() for x in present(xs)]  # tensors under torch.jit.trace
    return all(not isinstance(size, Tensor) and known(size == 0) for size in sizes)


def unless(wrong: Tensor, values: Tensor) -> Tensor:
    """`values`, or the runtime's error for an index out of range if any of `wrong` is true.

    A plain operator cannot raise an error of its own on a value. But eager torch, Inductor and ONNX
    Runtime all check indices, with no synchronisation, and before anything that needs the result.
    """
    return values[None].index_select(0, wrong.sum().reshape(1))[0]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, o: Options) -> Tensor:
    """All channels of the result, not yet rounded."""
    x = to_bshd(x, o.layout).to(cos.dtype)
    start, end = o.rotary_start, o.rotary_start + o.rotated_channels(x.shape[-1])
    # The older vmap has rules for narrow and reshape, but not for a whole slice or flatten.
    turned = x.narrow(3, start, end - start)
    adjacent_in, adjacent_out = _adjacency(o)
    a, b = _members(turned, adjacent_in)
    per_channel = cos.shape[-1] != a.shape[-1]
    cos_a, cos_b = _members(cos, o.interleaved) if per_channel else (cos, cos)
    sin_a, sin_b = _members(sin, o.interleaved) if per_channel else (sin, sin)
    if o.transpose:
        a, b = a * cos_a + b * sin_b, b * cos_b - a * sin_a
    else:
        a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    y = _joined(a, b, adjacent_out)
    if end - start != x.shape[-1]:
        y = torch.cat((x[..., :start], y, x[..., end:]), -1)
    return y


def angle_gradients(
    grads: Tensors, xs: Tensors, o: Options, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those that are wanted of the gradients of cos, sin and inv_freq. `xs` is what was rotated."""
    given = [(g, x) for g, x in zip(grads, xs, strict=True) if g is not None and x is not None]
    if not given or not any(wanted):
        return [None] * 3
    if are_empty(xs):
        angles = zip((o.cos, o.sin, o.inv_freq), wanted, strict=True)
        return [torch.zeros_like(t) if on and t is not None else None for t, on in angles]
    with torch.enable_grad():
        # New views, so that a sin which was computed from cos is still an input of its own.
        own = [t if t is None else t.view_as(t) for t in (o.cos, o.sin, o.inv_freq)]
        cos, sin, _ = coefficients(given[0][1], o._replace(cos=own[0], sin=own[1], inv_freq=own[2]))
    terms = zip(*(_coefficient_gradients(g, x, cos, o) for g, x in given), strict=True)
    used = [
        (t, sum(g[1:], g[0])) for t, g in zip((cos, sin), terms, strict=True) if t.requires_grad
    ]
    inputs = [t for t, on in zip(own, wanted, strict=True) if on and t is not None]
    outputs, weights = zip(*used, strict=True)
    found = iter(
        torch.autograd.grad(outputs, inputs, weights, create_graph=torch.is_grad_enabled())
    )
    return [next(found) if on else None for on in wanted]


def _coefficient_gradients(grad: Tensor, x: Tensor, cos: Tensor, o: Options) -> list[Tensor]:
    rotated = o.rotated_channels(x.shape[-1])
    (a, b), (ga, gb) = (
        _members(to_bshd(t, o.layout).narrow(3, o.rotary_start, rotated).to(cos.dtype), adjacent)
        for t, adjacent in zip((x, grad), _adjacency(o), strict=True)
    )
    # Each sine multiplies one member on its way to the other, with a minus sign in one direction.
    minus, plus = ((gb, a), (ga, b)) if o.transpose else ((ga, b), (gb, a))
    if cos.shape[-1] == a.shape[-1]:
        both = torch.addcmul(ga * a, gb, b), torch.addcmul(torch.mul(*plus), *minus, value=-1)
    else:
        sines = -torch.mul(*minus), torch.mul(*plus)
        both = _joined(ga * a, gb * b, o.interleaved), _joined(*sines, o.interleaved)
    return [gradient.sum_to_size(cos.shape) for gradient in both]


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
    # `where` lays its result out like its first operand, and unlike `copy_` it works under vmap.
    never = torch.zeros((), dtype=torch.bool, device=x.device)
    return torch.where(never, torch.empty_like(x), y)


def _members(x: Tensor, adjacent: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if adjacent else (x[..., :half], x[..., half:])


def _joined(a: Tensor, b: Tensor, adjacent: bool) -> Tensor:
    if adjacent:
        return torch.stack((a, b), -1).reshape(*a.shape[:-1], 2 * a.shape[-1])
    return torch.cat((a, b), -1)


def _adjacency(o: Options) -> tuple[bool, bool]:
    """Whether a pair's members are neighbours in the input, and in the result."""
    return (
        o.interleaved and not (o.deinterleave and o.transpose),
        o.interleaved and not (o.deinterleave and not o.transpose),
    )


def to_bshd(x: Tensor, layout: str) -> Tensor:
    return x[None] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])


def from_bshd(x: Tensor, layout: str) -> Tensor:
    return x[0] if layout == "thd" else x.permute(["bshd".index(axis) for axis in layout])


def coefficients(
    x: Tensor, o: Options, skipped: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """cos and sin that broadcast as [B, S, H, W], and which tokens are padding, as [1, T]."""
    padding = None
    if o.cos is None or o.sin is None:
        positions, padding = token_positions(x, o)
        angles = _angles(positions, o, o.rotated_channels(x.shape[-1]))[:, :, None]
        cos, sin = angles.cos(), angles.sin()
    elif o.cos.dim() == 2:
        rows, padding = table_rows(x, o, skipped)
        cos, sin = (_look_up(table, rows)[:, :, None] for table in (o.cos, o.sin))
    elif o.cos.dim() == len(o.layout):
        cos, sin = to_bshd(o.cos, o.layout), to_bshd(o.sin, o.layout)
    else:
        cos, sin = o.cos[:, :, None], o.sin[:, :, None]
    real = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.to(real).to(x.device), sin.to(real).to(x.device)
    if padding is not None:  # so that no NaN of an unused row reaches a gradient
        cos, sin = (t.masked_fill(padding[:, :, None, None], 0) for t in (cos, sin))
    if not known(o.attention_factor == 1):
        cos, sin = cos * o.attention_factor, sin * o.attention_factor
    return cos, -sin if o.inverse else sin, padding


def token_positions(x: Tensor, o: Options) -> tuple[Tensor, Tensor | None]:
    """Positions as [B or 1, S], with a first axis if they have several, and the padding."""
    index = torch.arange(batch_and_tokens(x, o.layout)[1], device=x.device)
    offset, padding = o.offset, None
    if o.cu_seqlens is not None:
        bounds = boundaries(o.cu_seqlens, index.shape[0])
        padding = (index >= bounds[-1])[None]
        # How many sequences end at or before each token. ONNX has no searchsorted.
        ends = bounds[1:]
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


def bad_boundaries(cu_seqlens: Tensor, tokens: int) -> Tensor:
    bounds = cu_seqlens.long()
    return torch.cat((bounds[:1] != 0, bounds[1:] < bounds[:-1], bounds[-1:] > tokens))


def boundaries(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return unless(bad_boundaries(cu_seqlens, tokens), cu_seqlens.long())


def _angles(positions: Tensor, o: Options, rotary_dim: int) -> Tensor:
    device = "cpu" if positions.device.type == "mps" else positions.device  # it has no float64
    if o.inv_freq is not None:
        frequencies = o.inv_freq.to(device).double()
    else:
        channels = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device)
        frequencies = (1.0 if o.base is None else o.base) ** (-channels / rotary_dim)
    if o.pair_axes is None:
        return positions.to(device)[..., None].double() * frequencies
    return positions.movedim(0, -1)[..., o.pair_axes].to(device).double() * frequencies


def in_table(positions: Tensor, o: Options) -> Tensor:
    assert o.cos is not None
    return (positions >= 0) & (positions < o.cos.shape[0])


def may_leave_table(tokens: int, o: Options) -> bool:
    """For tables with a row for each position. It is False only if the sizes rule that out."""
    assert o.cos is not None
    if any(isinstance(t, Tensor) for t in (o.positions, o.cu_seqlens, o.offset, tokens)):
        return True
    return not (known(o.offset >= 0) and known(o.offset + tokens <= o.cos.shape[0]))


def table_rows(
    x: Tensor, o: Options, skipped: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The row that each token reads, and the padding. It and the `skipped` tokens read row 0."""
    rows, padding = token_positions(x, o)
    if not may_leave_table(rows.shape[-1], o):
        return rows, padding
    outside = ~in_table(rows, o)
    for exempt in present((padding, skipped)):
        rows, outside = torch.where(exempt, 0, rows), outside & ~exempt
    return unless(outside, rows), padding


def _look_up(table: Tensor, rows: Tensor) -> Tensor:
    if table.shape[0] == 0:
        table = torch.nn.functional.pad(table, (0, 0, 0, 1))
    return table[rows]


def norm_rope_backward(
    grads: Tensors, xs: Tensors, norm: Norm, trained: Tensors, o: Options
) -> Tensors:
    """The gradients of q and k, then of their weights. It is differentiable in its turn."""
    wide = tuple(None if grad is None else _widened(grad) for grad in grads)
    dxs: list[Tensor | None] = [None, None]
    dweights: list[Tensor | None] = [None, None]
    for i, g in enumerate(rope(wide, o._replace(transpose=True))):
        x, weight = xs[i], norm.weights()[i]
        if x is None or g is None:
            continue
        scale = _inverse_rms(_widened(x), norm, o.layout)
        unit = _widened(x) * scale
        if weight is not None:
            factors = _factors(weight, g, norm, o.layout)
            if trained[i] is not None:
                dweight = (g * unit).sum_to_size(factors.shape)
                dweights[i] = dweight.reshape(weight.shape).to(weight.dtype)
            g = g * factors
        dxs[i] = _rounded((g - unit * _mean(g * unit, norm, o.layout)) * scale, x)
    return *dxs, *dweights


def rope_for_cache(call: Call) -> tuple[Tensor, ...]:
    """The new q, and what each token would store in each cache, as [B * S, H, D]."""
    xs, o, norm, c, *_ = call
    assert norm is not None and c is not None
    q = present(xs)[0]
    skipped, invalid = unstored_tokens(c, o)
    new_q, k = present(rope(rms_norm(xs, norm, o.layout), o, skipped))
    v = c.v
    if norm.applies("v", c.v_weight):
        v = _normalised(_widened(v), c.v_weight, norm._replace(across_heads=False), o.layout)

    dtype = c.out_dtype or q.dtype
    y = to_bshd(new_q, o.layout).to(q.dtype if dtype == q.dtype else new_q.dtype)
    y = torch.where(skipped[..., None, None], to_bshd(q, o.layout), unless(invalid, y))
    if c.q_nope is not None:
        y = torch.cat((to_bshd(c.q_nope, o.layout).to(y.dtype), y), -1)
    y = from_bshd(_as_stored(y, dtype, c.q_scale), o.layout)
    like_q = c.q_nope is None and c.out_dtype is None
    results = [laid_out_like(q, y) if like_q else y.clone(memory_format=torch.contiguous_format)]
    for x, cache, scale in ((k, c.k_cache, c.k_scale), (v, c.v_cache, c.v_scale)):
        rows = _as_stored(unless(invalid, to_bshd(x, o.layout)), cache.dtype, scale)
        results.append(rows.clone(memory_format=torch.contiguous_format).flatten(0, 1))
    return tuple(results)


def _as_stored(x: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    """`x` is [B, S, H, D]. For float8 it is divided by the scale, and saturates."""
    if dtype.itemsize > 1:
        return x.to(dtype)
    x, largest = _widened(x), torch.finfo(dtype).max
    if isinstance(scale, Tensor):
        # The clone gives memory to torch's lazy zeros, a division by which loses the sign.
        x = x / scale.clone().reshape(scale.numel(), 1)
    elif scale is not None:  # given a number, torch may multiply by its reciprocal
        x = x / x.new_full((), scale, dtype=torch.float32)
    return x.clamp(-largest, largest).to(dtype)


# From a cache, blocks and rows: a tensor to index, and the indices of those rows in it.
Locate = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, list[Tensor]]]


def store(
    rows: Sequence[Tensor],
    c: Cache,
    o: Options,
    locate: Locate = lambda cache, block, row: (cache, [block, row]),
) -> None:
    """Writes the tokens' rows into the caches, without the host learning which are stored.

    So every token must write somewhere. One that is not to be stored repeats the write of one that
    is, with the same slot and values, and so it does not matter which of the two comes last. If no
    token is to be stored, they all write back what slot 0 already holds.
    """
    skipped, invalid = unstored_tokens(c, o)
    stored = (~skipped & ~invalid).flatten()
    token = torch.arange(stored.shape[0], device=stored.device)
    last_stored = torch.nn.functional.pad(token * stored, (0, 1)).amax(0)  # there may be no tokens
    source = torch.where(stored, token, last_stored)
    stored = stored[source]
    slots = c.slots.flatten().long()[source] * stored
    zero = slots.new_zeros(1)
    for cache, new in zip((c.k_cache, c.v_cache), rows, strict=True):
        if known(cache.numel() == 0):
            continue
        target, first_slot = locate(cache, zero, zero)
        old = target[tuple(first_slot)]
        if cache.element_size() == 1:  # Inductor has no `where` for float8
            new, old = new.float(), old.float()
        values = torch.where(stored[:, None, None], new[source], old).to(cache.dtype)
        target, indices = locate(cache, slots // cache.shape[1], slots % cache.shape[1])
        target.index_put_(tuple(indices), values)


def unstored_tokens(c: Cache, o: Options) -> tuple[Tensor, Tensor]:
    """Which tokens are skipped, and which have a bad slot or position, as [B, S]."""
    slots = (c.slots[None] if o.layout == "thd" else c.slots).long()
    positions, padding = token_positions(c.v, o)
    skipped = slots < 0 if padding is None else (slots < 0) | padding
    invalid = slots >= c.k_cache.shape[0] * c.k_cache.shape[1]
    if o.cos is not None and o.cos.dim() == 2:
        invalid = invalid | ~in_table(positions, o)
    return skipped, invalid & ~skipped


def rms_norm(xs: Tensors, norm: Norm, layout: str) -> Tensors:
    """In the arithmetic's dtype, so that the result is rounded only once."""
    ys = []
    for name, x, weight in zip("qk", xs, norm.weights(), strict=True):
        y = None if x is None else _widened(x)
        applies = norm.applies(name, weight)
        ys.append(_normalised(y, weight, norm, layout) if y is not None and applies else y)
    return tuple(ys)


def _normalised(x: Tensor, weight: Tensor | None, norm: Norm, layout: str) -> Tensor:
    y = x * _inverse_rms(x, norm, layout)
    return y if weight is None else y * _factors(weight, y, norm, layout)


def _factors(weight: Tensor, x: Tensor, norm: Norm, layout: str) -> Tensor:
    """What multiplies the normalised `x`, in a shape that broadcasts against it."""
    factors = norm.weight_offset + weight.to(x.dtype)
    if not norm.across_heads:
        return factors
    heads, head_dim = x.shape[layout.index("h")], x.shape[-1]
    return factors.reshape((heads, 1, head_dim) if layout == "bhsd" else (heads, head_dim))


def _mean(x: Tensor, norm: Norm, layout: str) -> Tensor:
    return x.mean([layout.index("h"), -1] if norm.across_heads else -1, keepdim=True)


def _inverse_rms(x: Tensor, norm: Norm, layout: str) -> Tensor:
    return torch.rsqrt(_mean(x.square(), norm, layout) + norm.eps)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rounded(y: Tensor | None, x: Tensor | None) -> Tensor | None:
    return None if x is None or y is None else laid_out_like(x, y.to(x.dtype))
