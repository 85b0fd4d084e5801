"""What torch is doing around a call, and what kind of tensor it was given.

torch has no public names for most of that, so the private ones that eager calls need are all here.
tests/composition/test_torch_private.py checks that each still means what it did.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

__all__ = ["SingleLevelFunction", "enable_single_level_autograd_function"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

below_autograd = torch._C._AutoDispatchBelowAutograd


def profiled(name: str, function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, with the row in torch.profiler that the operator of this name would have."""
    if not profiler._is_profiler_enabled:
        return function
    return profiler.record_function(f"fused_rope::{name}")(function)


def needs_operator(or_profiling: bool = False) -> bool:
    """Whether a tracer, a mode or a transform is active, which would not see a direct call."""
    return (
        is_dynamo_compiling()
        or (or_profiling and profiler._is_profiler_enabled)  # one call fewer than asking apart
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """Apart from the one that sets a default device."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def in_func_transform() -> bool:
    """Whether a torch.func transform or forward-mode AD is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def making_graph() -> bool:
    """Whether operators are being kept to run again: by a tracer, or by a selective checkpoint."""
    if is_dynamo_compiling() or _is_tracing() or get_proxy_mode() is not None:
        return True
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def untraced(check: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hides a check from torch.jit.trace, under which sizes would be tensors."""

    @functools.wraps(check)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_dynamo_compiling() or not _is_tracing():
            return check(*args, **kwargs)
        state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return check(*args, **kwargs)
        finally:
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

    return wrapper


def is_plain(tensor: Tensor) -> bool:
    """Whether Python may ask for the tensor's storage and address."""
    return (
        not is_dynamo_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not tensor._is_zerotensor()
        and not torch._is_functional_tensor(tensor)
        and not _functorch.is_functorch_wrapped_tensor(tensor)
        and not _functorch.is_legacy_batchedtensor(tensor)
    )


def are_plain(*tensors: Tensor) -> bool:
    """Whether their memory holds their values, as it does not in a lazily negated view."""
    return all(is_plain(t) and not t.is_neg() for t in tensors)


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values, at no cost and unseen by any tracer."""
    return is_plain(tensor) and tensor.is_cpu and not (_len_torch_dispatch_stack() or _is_tracing())


def address(tensor: Tensor) -> tuple[object, Any] | None:
    """Which memory the tensor is in, and at which byte it starts, if Python can tell."""
    if not is_dynamo_compiling() and isinstance(tensor, FakeTensor):
        return tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    return (tensor.device, tensor.data_ptr()) if is_plain(tensor) else None


def may_be_symbolic(number: object) -> bool:
    """Whether it may stand for other values too. To torch.compile, a symbol looks like an int."""
    return is_dynamo_compiling() or isinstance(number, torch.SymInt)


def known(condition: Any) -> bool:
    """Whether a condition holds for all values of its symbolic sizes. It adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """Whether a condition holds, with a guard if it is symbolic. False if it depends on data."""
    if not is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def example_sizes(sizes: Sequence[Any]) -> list[int] | None:
    """The sizes in the call being traced, with no guard, or None if they cannot be had."""
    if is_dynamo_compiling():
        return None
    if set(map(type, sizes)) == {int}:
        return list(sizes)
    examples = [size if isinstance(size, int) else size.node.hint for size in sizes]
    return None if None in examples else [*map(int, examples)]


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()


@contextmanager
def restored_grad_modes(modes: tuple[bool, bool]) -> Iterator[None]:
    with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
        yield


def inplace_obstacle(tensor: Tensor, with_grad: bool) -> str | None:
    """What torch would refuse an in-place write for, which it finds out one tensor at a time."""
    if is_dynamo_compiling():
        return None  # tracing applies torch's own rules before anything runs
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor, outside inference mode"
    if tensor._is_zerotensor():
        return "an immutable zero tensor"
    if not with_grad:
        return None
    if tensor._base is not None:
        autograd = torch._C._autograd
        if autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT:
            return "a view from split, chunk or unbind, or one made without gradients"
        if tensor._base.requires_grad and tensor._base.is_leaf:
            return "a view of a leaf that requires grad"
    return "a leaf that requires grad" if tensor.requires_grad and tensor.is_leaf else None
