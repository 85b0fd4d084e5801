"""Stands in for the RoPE operators of `vllm._custom_ops`."""

import torch
from torch import Tensor

from .._core import Norm, Options, checks, route, write_back
from ._shape import shape_of

__all__ = ["fused_qk_norm_rope", "rotary_embedding"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotates `query` and `key` in place.

    >>> import torch
    >>> angles = torch.rand(100, 32)
    >>> cache, query = torch.cat((angles.cos(), angles.sin()), -1), torch.randn(3, 4 * 64)
    >>> rotary_embedding(torch.tensor([7, 0, 42]), query, None, 64, cache, True)

    Args:
        positions: `[T]` or `[B, S]`.
        query, key: The axes of `positions`, then `H * head_size` or `H, head_size`.
        head_size: D.
        cos_sin_cache: `[P, R]`. A row holds R/2 cosines and then R/2 sines.
        is_neox: True means **rotate-half** here, and False means adjacent pairs.
        rope_dim_offset: The first rotated channel.
        inverse: Negates sin.
    """
    head_size = _at_least(1, "head_size", head_size)
    options = _options(positions, cos_sin_cache, is_neox, rope_dim_offset, bool(inverse))
    tokens = shape_of("positions", positions)
    q = _in_heads("query", query, tokens, head_size)
    k = None if key is None else _in_heads("key", key, tokens, head_size)
    route.rope((q, k), options, True)


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin_cache: Tensor,
    is_neox: bool,
    position_ids: Tensor,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """Normalises each head of the q and k in `qkv`, and rotates it, in place.

    >>> qkv, weight = torch.randn(3, (4 + 2 + 2) * 64), torch.ones(64)
    >>> cache, positions = torch.rand(100, 64), torch.tensor([7, 0, 42])
    >>> fused_qk_norm_rope(qkv, 4, 2, 2, 64, 1e-6, weight, weight, cache, True, positions)

    Args:
        qkv: `[T, (num_heads_q + num_heads_k + num_heads_v) * head_dim]`.
        q_weight, k_weight: `[head_dim]`.
        cos_sin_cache, is_neox, position_ids: As for `rotary_embedding`.
        forced_token_heads_per_warp: Tunes vLLM's kernel, and means nothing here.
    """
    counts = {"num_heads_q": num_heads_q, "num_heads_k": num_heads_k, "num_heads_v": num_heads_v}
    heads = [_at_least(0, name, count) for name, count in counts.items()]
    options = _options(position_ids, cos_sin_cache, is_neox)
    tokens = shape_of("position_ids", position_ids)
    x = _in_heads("qkv", qkv, tokens, _at_least(1, "head_dim", head_dim))
    if (found := shape_of("qkv", x)[-2]) != sum(heads):
        raise ValueError(f"qkv has {found} heads of {head_dim}; expected {sum(heads)}")
    xs = x.narrow(-2, 0, heads[0]), x.narrow(-2, heads[0], heads[1])
    norm, inputs = Norm(q_weight, k_weight, True, eps, 0.0), (x, q_weight, k_weight, cos_sin_cache)
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in inputs):
        checks.check_writable(xs, options, ["qkv", "qkv"])
        # The norm's backward pass reads its inputs, which are about to be overwritten.
        write_back(xs, route.norm_rope(tuple(part.clone() for part in xs), norm, options))
    else:
        route.norm_rope(xs, norm, options, xs)


def _at_least(least: int, name: str, value: int) -> int:
    value = value if type(value) is int else checks.as_integer(name, value)
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return value


def _options(
    positions: Tensor, cos_sin_cache: Tensor, is_neox: bool, start: int = 0, inverse: bool = False
) -> Options:
    if type(is_neox) is not bool and is_neox not in (0, 1):  # an operator's bool takes those too
        checks.check_flag("is_neox", is_neox)
    tokens, cache = shape_of("positions", positions), shape_of("cos_sin_cache", cos_sin_cache)
    if len(tokens) not in (1, 2):
        raise ValueError(f"positions has shape {tokens}; expected [T] or [B, S]")
    if len(cache) != 2 or cache[1] % 2:
        raise ValueError(f"cos_sin_cache has shape {cache}; expected [P, R] with an even R")
    return Options(
        cos=cos_sin_cache[:, : cache[1] // 2],
        sin=cos_sin_cache[:, cache[1] // 2 :],
        positions=positions,
        layout="thd" if len(tokens) == 1 else "bshd",
        interleaved=not is_neox,
        rotary_dim=cache[1],
        rotary_start=start,
        inverse=inverse,
    )


def _in_heads(name: str, x: Tensor, tokens: list[int], head_size: int) -> Tensor:
    """Always a view, so that the write reaches the caller's tensor."""
    shape = shape_of(name, x)
    if shape[:-2] == tokens and shape[-1] == head_size:
        return x
    if shape[:-1] == tokens and shape[-1] % head_size == 0:
        return torch.unflatten(x, -1, (shape[-1] // head_size, head_size))
    raise ValueError(
        f"{name} has shape {shape}; expected positions' {tokens} and then H * {head_size}, or H "
        f"and {head_size}"
    )
