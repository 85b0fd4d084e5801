"""The rules for arguments, and the errors that say which one was broken.

The binding has the same rules, so these run only if it declines a call, or cannot be tried first.
"""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference, torch_private
from .options import LAYOUTS, Cache, Call, Norm, Options, Scale, Tensors, batch_and_tokens, present
from .overlap import Footprint, same_view

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
MAX_NORM_HEAD_DIM = 512
MAX_NORM_ACROSS_HEADS = 16_384
INDICES = (torch.int32, torch.int64)
NAMES = ("xs[0]", "xs[1]", "xs[2]")
OUT_NAMES = ("out[0]", "out[1]", "out[2]")
SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16)


@torch_private.untraced
def check_call(call: Call) -> Call:
    """Checks all but the values in tensors, and returns the call with numbers as Python's own."""
    xs, o, norm, c, out, grads, frozen = call
    o = check(xs, o, NAMES if norm is None else "qk")
    norm = None if norm is None else _check_norm(xs, norm, o.layout)
    if grads is not None:
        check(grads, o, "qk")  # like xs, they may have had their storage freed
    if norm is not None and c is not None:
        c = _check_cache(xs, norm, c, o, out or ())
    elif out is not None:
        _check_out(xs, norm, o, out)
    return Call(xs, o, norm, c, out, grads, frozen)


@torch_private.untraced
def check(xs: Tensors, o: Options, names: Sequence[str] = NAMES) -> Options:
    """The part of `check_call` that is about the rotation."""
    if not isinstance(o.layout, str):
        raise TypeError(f"layout is a {type(o.layout).__name__}; expected one of {LAYOUTS}")
    check_layout(o.layout)
    _check_count(xs, o)
    x = _check_inputs(xs, o.layout, names)
    for name in ("interleaved", "inverse", "deinterleave"):
        check_flag(name, getattr(o, name))
    if o.deinterleave and not o.interleaved:
        raise ValueError("deinterleave is True with interleaved=False; expected adjacent pairs")
    o = o._replace(
        base=None if o.base is None else as_number("base", o.base),
        offset=o.offset if isinstance(o.offset, Tensor) else as_integer("offset", o.offset),
        rotary_dim=None if o.rotary_dim is None else as_integer("rotary_dim", o.rotary_dim),
        rotary_start=as_integer("rotary_start", o.rotary_start),
        attention_factor=as_number("attention_factor", o.attention_factor),
    )
    pairs = _check_channels(o, x.shape[-1])
    _check_angles(present(xs), o, pairs)
    _check_positions(x, o, pairs)
    return o


def check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; expected one of {LAYOUTS}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is a {type(value).__name__}; expected True or False")


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an int")
    if torch_private.may_be_symbolic(value):
        return value  # type: ignore[return-value]  # a comparison would constrain it
    if not -(2**63) <= value < 2**63:  # type: ignore[operator]
        raise ValueError(f"{name} has {int(value).bit_length()} bits; expected it to fit int64")
    return operator.index(value)


def as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a float")
    number = float(as_integer(name, value) if isinstance(value, int) else value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {number}; expected a finite number")
    return number


@torch_private.untraced
def check_tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None
) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} is a {kind} tensor; expected a dense one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {' or '.join(map(str, dtypes))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected the first tensor's {device}")
    if torch_private.is_plain(value) and value.device.type in ("cpu", "cuda") and value.numel():
        if value.untyped_storage().nbytes() == 0:
            raise ValueError(f"{name} has had its storage freed; expected a tensor with memory")
        if value.data_ptr() % value.element_size():
            raise ValueError(f"{name} starts at an odd address; expected it aligned to its dtype")
    return value


def check_shape(name: str, tensor: Tensor, *allowed: Sequence[int]) -> None:
    # With | and &, symbolic sizes are compared as a whole, which adds no guard for a valid call.
    matches: Any = False
    for shape in allowed:
        if len(shape) == tensor.dim():
            same: Any = True
            for size, expected in zip(tensor.shape, shape, strict=True):
                same = same & (size == expected)
            matches = matches | same
    if not matches:
        expected_shapes = " or ".join(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected_shapes}")


def _check_count(xs: Tensors, o: Options) -> None:
    """Other libraries take the tables by position, and here they would be tensors to rotate."""
    no_angles = not o.has_angles() and not (type(o.rotary_dim) is int and o.rotary_dim == 0)
    hint = ". Pass tables by keyword: cos=cos, sin=sin" if no_angles and len(xs) >= 3 else ""
    if not 1 <= len(xs) <= 3:
        raise TypeError(f"got {len(xs)} tensors to rotate; expected one to three{hint}")
    if hint:
        raise ValueError(f"the angles come from nowhere; expected base, inv_freq or tables{hint}")


def _check_inputs(xs: Tensors, layout: str, names: Sequence[str]) -> Tensor:
    first = check_tensor(names[0], xs[0], FLOATS, None)
    heads = layout.index("h")
    for i, value in enumerate(xs):
        if value is None:
            continue
        x = check_tensor(names[i], value, (first.dtype,), first.device)
        if x.dim() != len(layout):
            raise ValueError(
                f"{names[i]} has shape {list(x.shape)}; expected {len(layout)} axes for layout "
                f"{layout!r}"
            )
        check_shape(names[i], x, [*first.shape[:heads], x.shape[heads], *first.shape[heads + 1 :]])
    _check_head_size(names[0], first)
    return first


def _check_head_size(name: str, x: Tensor) -> None:
    if torch_private.is_plain(x) and x.shape[-1] >= 2**30:
        raise ValueError(f"{name} has head size {x.shape[-1]}; expected less than 2**30")


def _check_channels(o: Options, head_dim: int) -> int:
    if not 0 <= o.rotary_start <= head_dim:
        raise ValueError(
            f"rotary_start is {o.rotary_start}; expected 0 to the head size {head_dim}"
        )
    rest, rotary_dim = head_dim - o.rotary_start, o.rotated_channels(head_dim)
    if rotary_dim % 2 != 0 or not 0 <= rotary_dim <= rest:
        raise ValueError(
            f"rotary_dim is {rotary_dim}{' by default' if o.rotary_dim is None else ''}; expected "
            f"an even number from 0 to {rest}, for head size {head_dim} and rotary_start "
            f"{o.rotary_start}"
        )
    return rotary_dim // 2


def _check_angles(xs: list[Tensor], o: Options, pairs: int) -> None:
    if (o.cos is None) != (o.sin is None):
        raise ValueError(f"{'cos' if o.cos is None else 'sin'} is None; expected both cos and sin")
    sources = [name for name in ("cos", "inv_freq", "base") if getattr(o, name) is not None]
    if not sources and o.rotary_dim == 0:
        return
    if len(sources) != 1:
        raise ValueError(
            f"the angles come from {' and '.join(sources) or 'nowhere'}; expected exactly one of "
            "base, inv_freq, or cos and sin"
        )
    if o.base is not None:
        if o.base <= 0:
            raise ValueError(f"base is {o.base}; expected a positive number")
    elif o.inv_freq is not None:
        check_tensor("inv_freq", o.inv_freq, FLOATS[2:], xs[0].device)
        check_shape("inv_freq", o.inv_freq, [pairs])
    else:
        _check_tables(xs, o, pairs)


def _check_tables(xs: list[Tensor], o: Options, pairs: int) -> None:
    cos = check_tensor("cos", o.cos, FLOATS, xs[0].device)
    check_shape("sin", check_tensor("sin", o.sin, (cos.dtype,), cos.device), cos.shape)
    if not 2 <= cos.dim() <= len(o.layout):
        raise ValueError(f"cos has shape {list(cos.shape)}; expected 2 to {len(o.layout)} axes")
    width = cos.shape[-1]
    if not (width == pairs) | (width == 2 * pairs):
        raise ValueError(
            f"cos and sin are {width} wide; expected {pairs} (a value per pair) or {2 * pairs} (a "
            "value per channel). To rotate only part of each head, give rotary_dim"
        )
    if cos.dim() == len(o.layout):
        for x in xs:
            sizes = zip(cos.shape[:-1], x.shape[:-1], strict=True)
            if not all((size == 1) | (size == full) for size, full in sizes):
                raise ValueError(
                    f"cos has shape {list(cos.shape)}; expected it to broadcast against "
                    f"{list(x.shape)} in layout {o.layout!r}"
                )
    elif cos.dim() == 3:
        batch, tokens = batch_and_tokens(xs[0], o.layout)
        check_shape("cos", cos, [batch, tokens, width], [1, tokens, width])


def _check_positions(x: Tensor, o: Options, pairs: int) -> None:
    batch, tokens = batch_and_tokens(x, o.layout)
    if o.cos is not None and o.cos.dim() != 2:
        given = [name for name in ("positions", "cu_seqlens") if getattr(o, name) is not None]
        if given or isinstance(o.offset, Tensor) or o.offset != 0:
            raise ValueError(
                f"{given[0] if given else 'offset'} was given with tables of shape "
                f"{list(o.cos.shape)}, which have a row for each token; expected tables [P, W]"
            )
    sequences = batch
    if o.cu_seqlens is not None:
        check_tensor("cu_seqlens", o.cu_seqlens, INDICES, x.device)
        if o.layout != "thd":
            raise ValueError(f"cu_seqlens was given with layout {o.layout!r}; expected 'thd'")
        if o.positions is not None:
            raise ValueError("cu_seqlens and positions were both given; expected one of them")
        if o.cu_seqlens.dim() != 1 or o.cu_seqlens.shape[0] == 0:
            raise ValueError(f"cu_seqlens has shape {list(o.cu_seqlens.shape)}; expected [N + 1]")
        sequences = o.cu_seqlens.shape[0] - 1
    if o.pair_axes is not None:
        check_shape("pair_axes", check_tensor("pair_axes", o.pair_axes, INDICES, x.device), [pairs])
        if o.inv_freq is None:
            raise ValueError("multi-axis positions were given without inv_freq; expected it")
        positions = check_tensor("positions", o.positions, INDICES, x.device)
        axes = max(positions.shape[0], 1) if positions.dim() else 1
        check_shape("positions", positions, [axes, batch, tokens], [axes, 1, tokens])
    elif o.positions is not None:
        check_tensor("positions", o.positions, INDICES, x.device)
        batched = [] if o.layout == "thd" else [[1, tokens], [batch, tokens]]
        check_shape("positions", o.positions, [tokens], *batched)
    if isinstance(o.offset, Tensor):
        check_tensor("offset", o.offset, INDICES + SMALL_INTEGERS, x.device)
        check_shape("offset", o.offset, [], [sequences])


@torch_private.untraced
def check_writable(
    xs: Tensors, o: Options, names: Sequence[str] = NAMES, read: Mapping[str, object] | None = None
) -> None:
    """All tensors are checked before the first is written. `read` has the other arguments."""
    if o.deinterleave:
        raise ValueError("inplace is True with deinterleave; expected an out-of-place call")
    check_apart(xs, names, {**o.tensors(), **(read or {})})
    check_autograd_allows_writing(xs, o, names)


def check_apart(xs: Tensors, names: Sequence[str], read: Mapping[str, object]) -> None:
    others = [(n, Footprint.of(t)) for n, t in read.items() if isinstance(t, Tensor)]
    written = [(n, Footprint.of(x)) for n, x in zip(names, xs, strict=False) if x is not None]
    for i, (name, own) in enumerate(written):
        if problem := own.sharing(written[:i], others):
            raise ValueError(
                f"{name} {problem}; expected each of its elements to have memory of its own, since "
                "it is written in place"
            )


def check_autograd_allows_writing(xs: Tensors, o: Options, names: Sequence[str] = NAMES) -> None:
    for i, x in enumerate(xs):
        if x is None:
            continue
        with_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *o.angles()))
        if obstacle := torch_private.inplace_obstacle(x, with_grad):
            raise RuntimeError(
                f"{names[i]} is {obstacle}, which cannot be written in place; expected a clone of "
                "it, or a call that is not in place"
            )


def _check_out(xs: Tensors, norm: Norm | None, o: Options, out: Tensors) -> None:
    """An output may be its own input, and then has its name. The rules of writing apply to all."""
    if len(out) != len(xs):
        raise ValueError(f"out has {len(out)} entries; expected {len(xs)}, one for each input")
    read, names = _by_name(xs, norm, None), []
    for name, out_name, x, y in zip(list(read), OUT_NAMES, xs, out, strict=False):
        names.append(name if y is x else out_name)
        if x is not None:
            check_shape(out_name, y := check_tensor(out_name, y, (x.dtype,), x.device), x.shape)
            if same_view(x, y):
                del read[name]
        elif y is not None:
            raise ValueError(f"{out_name} was given, but {name} is None; expected None")
    check_writable(out, o, names, read)


def _by_name(xs: Tensors, norm: Norm | None, c: Cache | None) -> dict[str, object]:
    """A call's inputs, under the names that its errors give them."""
    groups = ("qk" if norm else NAMES, xs), (Norm._fields, norm or ()), (Cache._fields, c or ())
    return {name: x for names, values in groups for name, x in zip(names, values, strict=False)}


def default_eps(q: object) -> float:
    """What None means to torch.nn.RMSNorm: the eps of the dtype that the arithmetic is done in."""
    is_float64 = isinstance(q, Tensor) and q.dtype == torch.float64
    return 2.0**-52 if is_float64 else 2.0**-23


def _check_norm(xs: Tensors, norm: Norm, layout: str) -> Norm:
    if norm.norm is not None:
        check_flag("norm", norm.norm)
    if norm.named is not None and sorted(norm.named) != [n for n in "kqv" if n in norm.named]:
        raise ValueError(
            f"norm is {norm.named!r}; expected True, False, or some of the letters of 'qkv'"
        )
    check_flag("across_heads", norm.across_heads)
    norm = norm._replace(
        eps=default_eps(xs[0]) if norm.eps is None else as_number("eps", norm.eps),
        weight_offset=as_number("weight_offset", norm.weight_offset),
    )
    if norm.eps < 0:
        raise ValueError(f"eps is {norm.eps}; expected 0 or more")
    for name, x, weight in zip("qk", xs, norm.weights(), strict=True):
        _check_weight(name, x, weight, norm, layout)
    return norm


def _check_weight(
    name: str, x: Tensor | None, weight: Tensor | None, norm: Norm, layout: str
) -> None:
    applies, across_heads = norm.applies(name, weight), norm.across_heads and name != "v"
    if weight is not None and (x is None or not applies):
        asked = norm.norm if norm.named is None else norm.named
        cause = f"{name} is None" if x is None else f"norm is {asked!r}"
        raise ValueError(f"{name}_weight was given, but {cause}; expected None")
    if x is None or not applies:
        return
    width = x.shape[-1] * x.shape[layout.index("h")] if across_heads else x.shape[-1]
    if weight is not None:
        check_tensor(f"{name}_weight", weight, FLOATS, x.device)
        check_shape(f"{name}_weight", weight, [width])
    limit = MAX_NORM_ACROSS_HEADS if across_heads else MAX_NORM_HEAD_DIM
    if width > limit:
        size = f"{width} channels in all its heads" if across_heads else f"head size {width}"
        kind = "a norm across heads" if across_heads else "a fused norm"
        raise ValueError(f"{name} has {size}; expected at most {limit} for {kind}")


def _check_cache(xs: Tensors, norm: Norm, c: Cache, o: Options, out: Tensors) -> Cache:
    q, heads = present(xs)[0], o.layout.index("h")
    k = check_tensor("k", xs[1], (q.dtype,), q.device)
    batch, tokens = batch_and_tokens(q, o.layout)
    check_tensor("slots", c.slots, INDICES, q.device)
    check_shape("slots", c.slots, [tokens] if o.layout == "thd" else [batch, tokens])
    _check_cache_tensor("k_cache", c.k_cache, c.k_cache, k, heads)
    if c.v is None:
        c = _without_v(c, norm, k, heads)
    _check_beside("v", c.v, k, heads)
    _check_weight("v", c.v, c.v_weight, norm, o.layout)
    _check_cache_tensor("v_cache", c.v_cache, c.k_cache, c.v, heads)
    if c.q_nope is not None:
        _check_beside("q_nope", c.q_nope, q, None)
    dtype = c.out_dtype or q.dtype
    for y in present(out):
        check_shape("out", _check_storage("out", y, q), c.result_shape(q))
        dtype = y.dtype
    c = c._replace(
        q_scale=_as_scale("q", c.q_scale, q, heads, dtype),
        k_scale=_as_scale("k", c.k_scale, k, heads, c.k_cache.dtype),
        v_scale=_as_scale("v", c.v_scale, c.v, heads, c.v_cache.dtype),
    )
    read = _by_name(xs, norm, c)
    del read["k_cache"], read["v_cache"]
    if any(same_view(q, y) for y in present(out)):
        del read["q"]
    check_writable((c.k_cache, c.v_cache, *out), o, ("k_cache", "v_cache", "out"), read)
    return c


def _without_v(c: Cache, norm: Norm, k: Tensor, heads: int) -> Cache:
    """Puts tensors with no heads in the places of v and its cache."""
    scale = None if type(c.v_scale) in (int, float) and c.v_scale == 1 else c.v_scale
    for name, value in (("v_cache", c.v_cache), ("v_weight", c.v_weight), ("v_scale", scale)):
        if value is not None:
            raise ValueError(f"{name} was given, but v is None; expected None")
    if norm.applies("v", None):
        raise ValueError(f"norm is {norm.named!r}, but v is None; expected a norm without 'v'")
    v = k.new_empty([*k.shape[:heads], 0, *k.shape[heads + 1 :]])
    return c._replace(v=v, v_cache=k.new_empty([*c.k_cache.shape[:2], 0, k.shape[-1]]))


def _check_beside(name: str, value: object, x: Tensor, free_axis: int | None) -> None:
    """It must be like `x` but for its head size, and its size along `free_axis`."""
    y = check_tensor(name, value, (x.dtype,), x.device)
    own, free = y.shape if y.dim() == x.dim() else x.shape, (free_axis, x.dim() - 1)
    check_shape(name, y, [own[i] if i in free else size for i, size in enumerate(x.shape)])
    _check_head_size(name, y)


def _check_storage(name: str, value: object, x: Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.dtype == torch.uint8:
        raise TypeError(
            f"{name} has dtype torch.uint8; expected a view of it that names its format, such as "
            f"{name}.view(torch.float8_e4m3fn)"
        )
    y = check_tensor(name, value, (x.dtype, *FLOAT8), x.device)
    if torch_private.is_plain(y) and y.is_neg():
        raise ValueError(f"{name} is a lazily negated view; expected an ordinary tensor")
    return y


def _check_cache_tensor(name: str, value: object, first: Tensor, x: Tensor, heads: int) -> None:
    cache, row = _check_storage(name, value, x), [x.shape[heads], x.shape[-1]]
    if cache.dim() != 4:
        hint = ""
        if cache.dim() == 3 and list(cache.shape[1:]) == row:
            hint = f". For a pool of [slots, H, D], pass {name}.unsqueeze(1)"
        elif cache.dim() == 3 and [1, cache.shape[2]] == row:
            hint = f". For one with no axis of heads, pass {name}.unsqueeze(2)"
        raise ValueError(
            f"{name} has shape {list(cache.shape)}; expected [blocks, block_size, H, D]{hint}"
        )
    check_shape(name, cache, [*first.shape[:2], *row])


def _as_scale(of: str, scale: Scale, x: Tensor, heads: int, dtype: torch.dtype) -> Scale:
    name = f"{of}_scale"
    if isinstance(scale, Tensor):
        check_tensor(name, scale, (torch.float32,), x.device)
        if scale.numel() != 1 and list(scale.shape) != [x.shape[heads]]:
            raise ValueError(
                f"{name} has shape {list(scale.shape)}; expected one element, or [{x.shape[heads]}]"
                " with one for each head"
            )
    elif scale is None or (scale := as_number(name, scale)) == 1:
        return scale
    elif not 2.0**-126 <= scale <= 2.0**128 - 2.0**104:
        raise ValueError(f"{name} is {scale}; expected a positive number in the range of float32")
    if dtype not in FLOAT8:
        where = "result" if of == "q" else "cache"
        wanted = "a float8 out=" if of == "q" else "float8"
        raise ValueError(f"{name} was given for a {dtype} {where}; expected {wanted}")
    return scale


def check_no_derivatives(call: Call) -> None:
    """The cache step has none, and nor has any call with `out`."""
    xs, o, norm, c, out, *_ = call
    if c is None and out is None:
        return
    what = "a call with out=" if c is None else "fused_rope_to_cache"
    outputs = dict(zip(OUT_NAMES if c is None else ["out"], out or (), strict=False))
    for name, value in {**_by_name(xs, norm, c), **o.tensors(), **outputs}.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} requires grad, but {what} has no gradients; expected torch.no_grad() or "
                "torch.inference_mode()"
            )
        if isinstance(value, Tensor) and torch_private.has_tangent(value):
            raise RuntimeError(
                f"{name} has a tangent, but {what} has no derivatives; expected it outside "
                "forward-mode AD"
            )


def check_values(xs: Tensors, o: Options, c: Cache | None = None) -> None:
    """Raises for bad boundaries, slots and positions, where the host can tell without waiting."""
    xs, slots = (xs, None) if c is None else (c.inputs(xs), c.slots)
    indices = [t for t in (o.positions, o.offset, o.cu_seqlens, slots) if isinstance(t, Tensor)]
    if not all(torch_private.can_read(t) for t in indices) or reference.are_empty(xs):
        return
    x = present(xs)[0]
    batch, tokens = batch_and_tokens(x, o.layout)
    if o.cu_seqlens is not None and reference.bad_boundaries(o.cu_seqlens, tokens).any():
        raise ValueError(
            f"cu_seqlens is {o.cu_seqlens}; expected it to start at 0, never decrease, and end at "
            f"or before the {tokens} tokens"
        )
    skipped = None
    if c is not None:
        skipped, (blocks, block_size) = reference.unstored_tokens(c, o)[0], c.k_cache.shape[:2]
        used = c.slots.reshape(skipped.shape)[~skipped].long()
        if beyond := used[used >= blocks * block_size][:1].tolist():
            raise IndexError(
                f"slots holds {beyond[0]}; expected less than {blocks * block_size}, for {blocks} "
                f"blocks of {block_size}"
            )
    if o.cos is None or o.cos.dim() != 2:
        return
    rows = o.cos.shape[0]
    sizes = batch, tokens, rows, o.offset
    if isinstance(tokens, Tensor) or any(torch_private.may_be_symbolic(size) for size in sizes):
        return
    if indices:
        positions, padding = reference.token_positions(x, o)
        outside = ~reference.in_table(positions, o)
        for exempt in present((padding, skipped)):
            outside = outside & ~exempt
        wrong = positions.expand_as(outside)[outside][:1].tolist()
    else:
        ends = (o.offset, o.offset + tokens - 1) if isinstance(o.offset, int) else ()
        wrong = [position for position in ends if not 0 <= position < rows]
    if wrong:
        raise IndexError(
            f"positions and offset give position {wrong[0]}; expected 0 to "
            f"{rows - 1}, since cos and sin have {rows} rows"
        )
