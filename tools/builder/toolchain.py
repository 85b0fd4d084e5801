"""Finds the host's compiler and headers, and has what nvidia.py and amd.py share."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

SWITCH = "FUSED_ROPE_BACKEND"
WITHOUT_GPU = f"To build without GPU kernels, set {SWITCH}=cpu."


class BuildError(RuntimeError):
    """The build cannot go on as it was asked to."""


@dataclass(frozen=True)
class GpuCompiler:
    platform: str  # "cuda" or "hip"
    command: list[str]
    architectures: list[str]
    flags: list[str]
    link_flags: list[str]


def cxx() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"found no C++ compiler {command[0]!r}: install g++ or set CXX")
    return command


def ninja() -> str:
    if importlib.util.find_spec("ninja"):
        packaged = shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)
        if packaged:
            return packaged
    found = shutil.which("ninja")
    if not found:
        raise BuildError("found no ninja: pip install ninja")
    return found


def header_folders() -> list[Path]:
    """Where dlpack.h and pybind11 are. An installed torch has both, for a build with no network."""
    return [
        _folder_with("dlpack.h", ("tvm_ffi", "include/dlpack"), ("torch", "include/ATen")),
        _folder_with("pybind11/pybind11.h", ("pybind11", "include"), ("torch", "include")),
    ]


def _folder_with(header: str, *places: tuple[str, str]) -> Path:
    for package, inside in places:
        spec = importlib.util.find_spec(package)  # finds it without importing it
        if spec and spec.origin and (Path(spec.origin).parent / inside / header).exists():
            return Path(spec.origin).parent / inside
    raise BuildError(f"found no {header}: install torch, or build with pip's build isolation")


def named_by(variables: tuple[str, ...], program: str) -> str | None:
    """The program in a toolkit that one of the variables names. Many hold only a runtime."""
    for variable in variables:
        if home := os.environ.get(variable):
            if not Path(home).is_dir():
                raise BuildError(
                    f"{variable} is {home!r}, which is no folder: correct or unset it."
                )
            if found := shutil.which(program, path=Path(home, "bin")):
                return found
    return None


def output(*command: str, advice: str = "") -> str:
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        raise BuildError(f"{shlex.join(command)} failed:\n{result.stdout}\n{advice}{WITHOUT_GPU}")
    return result.stdout


def words(names: str) -> list[str]:
    return re.findall(r"[^\s;,]+", names)
