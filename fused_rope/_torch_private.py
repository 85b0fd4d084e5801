"""Every private name of torch that this package needs. tests/test_torch_private.py tries each."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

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
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

__all__ = ["SingleLevelFunction", "enable_single_level_autograd_function"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

below_autograd = torch._C._AutoDispatchBelowAutograd


def watched() -> bool:
    """Whether anything records or transforms operators, and so would miss a direct call."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or (_is_torch_function_mode_enabled() and _has_watching_function_mode())
    )


def _has_watching_function_mode() -> bool:
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def exporting() -> bool:
    """In torch 2.11, torch.compiler.is_exporting() is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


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


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values, at no cost and unseen by any tracer."""
    return is_plain(tensor) and tensor.is_cpu and not (_len_torch_dispatch_stack() or _is_tracing())


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and torch._unpack_dual(tensor, 0).tangent is not None


def grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()


@contextmanager
def restored_grad_modes(modes: tuple[bool, bool]) -> Iterator[None]:
    with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
        yield


def inplace_obstacle(tensor: Tensor, with_grad: bool) -> str | None:
    """What torch would refuse an in-place write for, which it finds out one tensor at a time."""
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
