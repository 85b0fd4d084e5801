"""Builds and loads test copies of the extension: with the GPU emulated, and under sanitizers."""

import ctypes
import functools
import importlib.util
import itertools
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import filelock
import numpy as np

from tests import simde
from tools.builder import extension, toolchain

HERE = Path(__file__).parent
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_copies = itertools.count()


class State(ctypes.Structure):
    """emulator::State."""

    _fields_ = [
        (
            name,
            {"kernel": ctypes.c_char_p, "architectures": ctypes.c_char * 64}.get(
                name, ctypes.c_int64
            ),
        )
        for name in (
            *("multiprocessors", "max_blocks", "warp_size", "ptx_version", "current_device"),
            *("driver_error", "image_error", "launch_error"),
            *("launches", "overlapped_launches", "launch_device", "block_threads"),
            *("trace", "trace_capacity", "trace_length", "kernel", "architectures"),
        )
    ]


@functools.cache
def build(emulated, sanitized):
    variant = "sanitized" if sanitized else "plain"
    folder = extension.ROOT / "build" / f"tests-{variant}-{sysconfig.get_config_var('SOABI')}"
    target = folder / ("emulated.so" if emulated else "cpu.so")
    strict = ["-Werror"] if os.environ.get("CI") else []  # other compilers have other warnings
    flags = [*strict, *(SANITIZERS if sanitized else ["-O1"])]
    compiler = [*toolchain.cxx(), *extension.HOST_FLAGS, *flags]
    if emulated:
        shimmed = [*compiler, f"-I{HERE}", *extension.header_flags(), "-fno-strict-aliasing"]
        as_cpp = [*shimmed, "-Wno-unknown-pragmas", "-x", "c++"]
        as_cpp += ["-Og"] if sanitized else []  # which halves the time to compile them
        gpu = [extension.Unit(source, as_cpp) for source in extension.GPU_SOURCES]
        gpu.append(extension.Unit(HERE / "emulator.cpp", shimmed))
    else:
        gpu = [extension.Unit(extension.CSRC / "gpu/absent.cpp", compiler)]
    # The plain build's CPU kernels run only through SIMDe, so they may as well compile quickly.
    cpu = simde.standing_in(extension.cpu_units(compiler if sanitized else [*compiler, "-O0"]))
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        units = [*gpu, extension.binding_unit(compiler), *cpu]
        extension.build(target, folder, units, toolchain.cxx(), [*extension.LINK_FLAGS, *flags])
    return target


def load(path):
    """A copy of the extension at `path`, with its own globals, and that copy as a C library."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        number = next(_copies)
        copy = shutil.copy(path, Path(folder, f"copy{number}.so"))
        spec = importlib.util.spec_from_file_location(f"copy{number}._C", copy)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module, ctypes.CDLL(str(copy))


class Emulator:
    """A GPU of its own, whose tensors are CPU tensors."""

    def __init__(self, sanitized=False, multiprocessors=132, max_blocks=65535, warp_size=32):
        self.kernels, library = load(build(True, sanitized))
        library.emulator_state.restype = ctypes.POINTER(State)
        self.state = library.emulator_state().contents
        self.state.multiprocessors = multiprocessors
        self.state.max_blocks = max_blocks
        self.state.ptx_version = 90
        self.state.warp_size = warp_size

    def trace(self, function, capacity=2**21):
        """The result of `function`, and (thread, address, bytes, is_store) for each access."""
        records = np.zeros((capacity, 4), np.int64)
        self.state.trace, self.state.trace_capacity = records.ctypes.data, capacity
        self.state.trace_length = 0
        try:
            result = function()
        finally:
            self.state.trace = 0
        assert self.state.trace_length <= capacity
        return result, records[: self.state.trace_length]
