"""Numbers that a module needs as a tensor on whichever device its input is on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._torch_private import watched


class Constant:
    """A vector kept as Python numbers, with a tensor made from them once for each device.

    A buffer would be rounded by casts and left as garbage by meta initialisation.
    """

    def __init__(self, values: Sequence[float], dtype: torch.dtype) -> None:
        self.values = tuple(values)
        self.dtype = dtype
        self._tensors: dict[torch.device, Tensor] = {}
        self.beside(torch.empty(0))
        # For a plain CPU tensor, if it is there: reading it is quicker than calling `beside`.
        self.on_cpu = self._tensors.get(torch.device("cpu"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values, self.dtype)

    def beside(self, other: Tensor) -> Tensor:
        """The vector on the device of `other`. It is shared, so it must not be modified."""
        device = other.device
        tensor = self._tensors.get(device)
        if tensor is not None and (type(other) is Tensor or not _faking()):
            return tensor
        if torch.compiler.is_compiling() or _faking():
            return self._copied(device)
        # A transform's tensors die with it, and a captured fill has yet to run.
        keep = not (watched() or (other.is_cuda and torch.cuda.is_current_stream_capturing()))
        with torch.inference_mode(False):  # or it could not be saved for backward
            if not other.is_cuda:
                tensor = self._copied(device)
            elif not keep:
                tensor = self._filled(device)
            else:
                # Any stream may read it next. On a stream of their own, the fills can be waited
                # for without waiting for the program's work.
                stream = torch.cuda.Stream(device)
                with torch.cuda.stream(stream):
                    tensor = self._filled(device)
                stream.record_event().synchronize()
        if keep:
            self._tensors[device] = tensor
        return tensor

    def _copied(self, device: torch.device) -> Tensor:
        too_wide = device.type == "mps" and self.dtype == torch.float64
        dtype = torch.float32 if too_wide else self.dtype
        return torch.tensor(self.values, dtype=dtype, device=device)

    def _filled(self, device: torch.device) -> Tensor:
        """Unlike a copy from the host, fills do not synchronise, and CUDA graphs capture them."""
        tensor = torch.empty(len(self.values), dtype=self.dtype, device=device)
        for index, value in enumerate(self.values):
            tensor[index].fill_(value)
        return tensor


def _faking() -> bool:
    """Whether a mode is replacing new tensors with stand-ins, which do not mix with real ones."""
    return type(torch.empty(0, device="cpu")) is not Tensor
