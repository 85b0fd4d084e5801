"""Calls the kernels once autograd and every transform have had their turn."""

import warnings

import torch
from torch import Tensor

from . import _checks, _native, _reference
from ._options import Options, Tensors, present

_warned: set[torch.device] = set()


def rope(xs: Tensors, o: Options, inplace: bool = False) -> Tensors:
    ys = _native.kernels.rope(xs, o, inplace, True)
    if isinstance(ys, tuple):
        return ys
    xs = tuple(None if x is None else unwrapped(x) for x in xs)
    o = _checks.check(xs, unwrapped_options(o))
    first = present(xs)[0]
    _reference.check_values(first, o)
    if inplace:
        _checks.check_writable(xs, o)
    if has_kernels(first):
        return accepted(_native.kernels.rope(xs, o, inplace, True))
    ys = _reference.rope(xs, o)
    return write_back(xs, ys) if inplace else ys


def write_back(xs: Tensors, ys: Tensors) -> Tensors:
    for x, y in zip(present(xs), present(ys), strict=True):
        x.copy_(y)
    return xs


def unwrapped(tensor: Tensor) -> Tensor:
    """Down here, a subclass is only a Python type around ordinary memory."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def unwrapped_options(o: Options) -> Options:
    return o._replace(**{name: unwrapped(t) for name, t in o.tensors().items()})  # type: ignore[arg-type]


def accepted(result: Tensors | str | None) -> Tensors:
    if not isinstance(result, tuple):
        raise RuntimeError(f"fused_rope's kernels declined the call: {result}")
    return result


def has_kernels(x: Tensor) -> bool:
    """Warns, once for each device, when it has none."""
    problem = _native.kernels.device_problem(x)
    if problem is not None and x.device not in _warned:
        _warned.add(x.device)
        warnings.warn(
            f"fused_rope is running its slow reference on {x.device}: {problem}. {_remedy(x)}",
            RuntimeWarning,
            stacklevel=2,
        )
    return problem is None


def _remedy(x: Tensor) -> str:
    if not x.is_cuda:
        return "For the kernels, use a CPU, CUDA or ROCm device."
    if torch.version.hip:
        platform, variable = "hip", "PYTORCH_ROCM_ARCH"
    else:
        platform, variable = "cuda", "TORCH_CUDA_ARCH_LIST"
    return (
        f"Reinstall it with FUSED_ROPE_BACKEND={platform} and {variable} set for this card, using "
        "a toolkit no newer than the driver (pip install --force-reinstall --no-deps "
        "--no-cache-dir)."
    )
