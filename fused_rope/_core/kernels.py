"""Calls the kernels once autograd and every transform have had their turn."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks, native, reference
from .options import Call, Tensors, present
from .remedy import remedy

_warned: set[torch.device] = set()


def try_binding(call: Sequence[Any], below_autograd: bool) -> Any:
    """Gives a tuple of results, unless the binding declines. Plain tuples will do as records."""
    xs, o, norm, cache, out, grads, frozen = call
    if norm is None:
        return native.kernels.rope(xs, o, out, below_autograd)
    if grads is not None:
        return native.kernels.norm_rope_backward(grads, xs, norm, frozen, o)
    if cache is None:
        return native.kernels.norm_rope(xs, norm, o, out, below_autograd)
    return native.kernels.rope_to_cache(xs, norm, cache, o, out or (), below_autograd)


def run(call: Call) -> Any:
    """Gives any call's results, by the reference if its device has no kernels."""
    results = try_binding(call, True)
    if not isinstance(results, tuple):
        # Either the checks find its error, or it only has to be put in the binding's form.
        call = Call._make(None if record is None else _for_binding(record) for record in call)
        checks.check_call(call)
        checks.check_values(call.xs, call.o, call.cache)
        results = try_binding(call, True) if _has_kernels(call.xs) else reference.run(call)
    if not isinstance(results, tuple):
        raise RuntimeError(f"fused_rope's kernels declined the call: {results}")
    if call.grads is None:
        return results
    # The gradients of q and k, then of their weights, which a CPU leaves as rows to be added up.
    return *results[:2], *(
        sums if weight is None or sums.dim() == 1 else sums.sum(0).to(weight.dtype)
        for sums, weight in zip(results[2:], call.trained_weights(), strict=True)
    )


def rope_for_cache(call: Call) -> Any:
    """The new q, and what each token would store in each cache, as [B * S, H, D]."""
    checks.check_values(call.xs, call.o, call.cache)  # so that an error is about the caller's slots
    return on_scratch_caches(run, call)


def on_scratch_caches(step: Callable[..., Any], call: Call, *rest: Any) -> Any:
    """Has `step` store each token at its own index in new caches, and adds them to its result."""
    c: Any = call.cache
    count, capacity = c.slots.numel(), c.k_cache.shape[0] * c.k_cache.shape[1]
    own = torch.arange(count, device=c.slots.device).view(c.slots.shape)
    # A slot that is negative stays so, and one that is out of range stays so.
    own.masked_fill_(c.slots < 0, -1).masked_fill_(c.slots.long() >= capacity, count)
    k_cache, v_cache = (t.new_empty(1, count, *t.shape[2:]) for t in (c.k_cache, c.v_cache))
    scratch = c._replace(k_cache=k_cache, v_cache=v_cache, slots=own)
    ys = step(call._replace(cache=scratch), *rest)
    return (*ys, k_cache[0], v_cache[0]) if type(ys) is tuple else ys


def _for_binding(record: Any) -> Any:
    """The binding takes no subclasses, and no offsets of 8 or 16 bits, which the checks allow.

    Subclasses have had their turn, and any that is left is a Python type on plain memory.
    """
    record = getattr(record, "_make", tuple)(
        v.as_subclass(Tensor) if isinstance(v, Tensor) and type(v) is not Tensor else v
        for v in record
    )
    offset = getattr(record, "offset", None)
    if isinstance(offset, Tensor) and offset.dtype in checks.SMALL_INTEGERS:
        wide = checks.check_tensor("offset", offset, [offset.dtype], None).long()
        return record._replace(offset=wide)
    return record


def _has_kernels(xs: Tensors) -> bool:
    """Warns, once for each device, when it has none."""
    x = present(xs)[0]
    problem = native.kernels.device_problem(x)
    if problem is not None and x.device not in _warned:
        _warned.add(x.device)
        warnings.warn(
            f"fused_rope is running its slow reference on {x.device}: {problem}. "
            + remedy(x.device, problem),
            RuntimeWarning,
            stacklevel=2,
        )
    return problem is None
