"""Numbers that a module needs as a tensor on whichever device its input is on."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from .._core import torch_private

# Every vector that has been put on a GPU, by device, dtype and values. None is ever freed: kernels
# on any stream, and CUDA graphs, may read one after its module is gone, and torch's allocator knows
# nothing of them, so it would hand the memory to another tensor. Equal modules share an entry, and
# an entry is about 512 bytes of GPU memory.
_on_gpus: dict[tuple[torch.device, torch.dtype, tuple[float, ...]], Tensor] = {}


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

    def beside(self, other: Tensor) -> Tensor:
        """The vector on the device of `other`. It is shared, so it must not be modified."""
        device = other.device
        tensor = self._tensors.get(device)
        if tensor is not None and (type(other) is Tensor or not _faking()):
            return tensor
        if torch.compiler.is_compiling() or (not torch_private.is_plain(other) and _faking()):
            return self._copied(device)  # it belongs to the trace, so it is not kept
        if not other.is_cuda:
            return self._tensors.setdefault(device, _unobserved(lambda: self._copied(device)))

        key = (device, self.dtype, self.values)
        if key not in _on_gpus:
            if torch.cuda.is_current_stream_capturing():
                # A CUDA graph records these fills and does not run them. The tensor will hold the
                # values only once the graph is replayed, so no other call may use it.
                with torch.inference_mode(False):  # or it could not be saved for backward
                    return self._filled(device)
            # If two threads get here together, both go on with the first one's tensor.
            _on_gpus.setdefault(key, _unobserved(lambda: self._ready_for_any_stream(device)))
        return self._tensors.setdefault(device, _on_gpus[key])

    def _copied(self, device: torch.device) -> Tensor:
        if device.type == "meta":  # torch.compile cannot trace torch.tensor on this device
            return torch.empty(len(self.values), dtype=self.dtype, device=device)
        too_wide = device.type == "mps" and self.dtype == torch.float64
        dtype = torch.float32 if too_wide else self.dtype
        return torch.tensor(self.values, dtype=dtype, device=device)

    def _filled(self, device: torch.device) -> Tensor:
        """Unlike a copy from the host, fills do not synchronise, and CUDA graphs capture them."""
        tensor = torch.empty(len(self.values), dtype=self.dtype, device=device)
        for index, value in enumerate(self.values):
            tensor[index].fill_(value)
        return tensor

    def _ready_for_any_stream(self, device: torch.device) -> Tensor:
        """Fills it and waits. On a side stream, that does not wait for the caller's work.

        This changes the thread's device and stream for good, so it is only for `_unobserved`.
        """
        torch.cuda.set_device(device)
        stream = _filling_stream(device)
        torch.cuda.set_stream(stream)
        tensor = self._filled(device)
        stream.record_event().synchronize()
        return tensor


@functools.cache
def _filling_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since torch's allocator sets 2 MiB aside for each stream that asks it for any."""
    return torch.cuda.Stream(device)


def _unobserved(make: Callable[[], Tensor]) -> Tensor:
    """Calls `make` in a new thread, so that its tensor is an ordinary one, fit to keep.

    The caller may be under a dispatch mode, a torch.func transform, a tracer, inference mode or a
    memory pool. A tensor made there can be unusable once that has ended, and a mode would see
    operators in a module's first call that its later calls lack. All of these apply to one thread
    only, so a new thread is free of them.
    """
    result: Future[Tensor] = Future()

    def run() -> None:
        try:
            result.set_result(make())
        except BaseException as error:
            result.set_exception(error)

    # Not an executor, which refuses work once the main thread has returned.
    threading.Thread(target=run).start()
    return result.result()


def _faking() -> bool:
    """Whether a mode is replacing new tensors with stand-ins, which do not mix with real ones."""
    return type(torch.empty(0, device="cpu")) is not Tensor
