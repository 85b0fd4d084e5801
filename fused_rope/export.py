"""Turns an exported program into one that runs without fused_rope."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ._core import Call, Options, Tensors, checks, ops, present, reference

__all__ = ["lower", "lower_for_onnx"]

# The options that `_with_onnx_node` takes into account. A call with any other gets plain operators.
_NODE_KNOWS = {
    *("cos", "sin", "inv_freq", "base", "attention_factor", "inverse"),
    *("positions", "offset", "cu_seqlens", "pair_axes"),
    *("layout", "interleaved", "rotary_dim", "rotary_start"),
}


def lower(program: ExportedProgram) -> ExportedProgram:
    """`program`, with fused_rope's operators replaced by PyTorch's own.

    >>> import torch
    >>> from fused_rope import RotaryEmbedding
    >>> program = torch.export.export(RotaryEmbedding(8), (torch.ones(1, 4, 2, 8),))
    >>> plain = lower(program)
    """
    return _replace(program, reference.rope)


def lower_for_onnx(program: ExportedProgram) -> ExportedProgram:
    """Like `lower`, but with ONNX's RotaryEmbedding node where it fits.

    Give the result to `torch.onnx.export` with `opset_version=23` or later.
    """
    return _replace(program, _with_onnx_node)


def _replace(
    program: ExportedProgram, rope: Callable[[Tensors, Options], Tensors]
) -> ExportedProgram:
    def rotate(xs: Tensors, o: Options) -> Tensors:
        checks.check_values(xs, o)
        return rope(xs, o)

    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            # torch records a write as a call of a wrapper, whose first argument is the operator.
            if node.args and node.args[0] is ops.ROPE_TO_CACHE.overloads.default:
                raise ValueError(
                    "the program's call of fused_rope_to_cache was decomposed by an earlier "
                    "release, and cannot be lowered; expected the model to be exported again"
                )
    # rope_to_cache needs no entry: it is first turned into rope_for_cache and index_put.
    replacements: dict[ops.Operator, Callable[[Call], Tensors]] = {
        ops.ROPE: partial(reference.run, rope=rotate),
        ops.NORM_ROPE: partial(reference.run, rope=rotate),
        ops.ROPE_FOR_CACHE: reference.rope_for_cache,
    }
    lowered: ExportedProgram = program.run_decompositions(
        {op.overloads.default: op.bound(f) for op, f in replacements.items()}
    )
    return lowered


def _with_onnx_node(xs: Tensors, o: Options) -> Tensors:
    """The node rotates leading channels, by a value for each pair that all heads share."""
    defaults = Options._field_defaults
    unknown = [(getattr(o, name), defaults[name]) for name in o._fields if name not in _NODE_KNOWS]
    if any(type(value) is not type(default) or value != default for value, default in unknown):
        return reference.rope(xs, o)
    first = present(xs)[0]
    rotary_dim = o.rotated_channels(first.shape[-1])
    if o.base is not None:
        # The exporter rounds a Python float to float32, but keeps an integer whole.
        fraction, exponent = math.frexp(o.base)
        one = torch.ones((), dtype=torch.int64, device=first.device)
        base = (one * int(fraction * 2**53)).double() * (one * 2).double() ** (exponent - 53)
        channels = torch.arange(0, rotary_dim, 2, device=first.device).double()
        o = o._replace(base=None, inv_freq=base ** (-channels / rotary_dim))
    cos, sin, padding = reference.coefficients(first, o)
    leading = o.rotary_start == 0 and isinstance(rotary_dim, int) and rotary_dim > 0
    per_pair = cos.shape[2] == 1 and 2 * cos.shape[3] == rotary_dim
    if not (leading and per_pair and cos.dtype == torch.float32):
        return reference.rope(xs, o)

    def rotate(x: Tensor) -> Tensor:
        wide = reference.to_bshd(x, o.layout).float()  # so that the result is rounded once
        batch, tokens, heads, _ = wide.shape
        # The node takes [B, H, S, D], or [B, S, H * D] when H is a constant.
        flat = o.layout != "bhsd" and isinstance(heads, int)
        y = torch.onnx.ops.rotary_embedding(
            wide.flatten(2) if flat else wide.transpose(1, 2),
            cos[:, :, 0].expand(batch, tokens, -1),
            sin[:, :, 0].expand(batch, tokens, -1),
            interleaved=o.interleaved,
            num_heads=heads if flat else 0,
            rotary_embedding_dim=rotary_dim,
        )
        return reference.finish(y.reshape(wide.shape) if flat else y.transpose(1, 2), x, padding, o)

    return tuple(None if x is None else rotate(x) for x in xs)
