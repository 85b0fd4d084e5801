"""Describes the extension's objects to ninja, and has it build them."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import ROOT
from tools.builder import toolchain

CSRC = ROOT / "csrc"
GPU_SOURCES = sorted(CSRC.glob("gpu/*.cu"))

# Contraction is off so that the source alone decides where a multiplication is fused. Trapping is
# off so that loops with comparisons vectorise; neither changes a value.
HOST_FLAGS = [
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-fopenmp-simd"),
    *("-ftree-slp-vectorize", "-pthread", f"-I{CSRC}"),
]
LINK_FLAGS = ["-shared", "-pthread", "-ldl"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": [*_AVX512, "-mavx512bf16"]},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}


@dataclass(frozen=True)
class Unit:
    """A source file, and the compiler and flags that turn it into an object."""

    source: Path
    command: Sequence[str]


def header_flags() -> list[str]:
    folders = [*toolchain.header_folders(), sysconfig.get_paths()["include"]]
    return [word for folder in folders for word in ("-isystem", str(folder))]


def cpu_units(compiler: Sequence[str], machine: str = platform.machine()) -> list[Unit]:
    sets = {"portable": [], **_INSTRUCTION_SETS.get(machine, {})}
    units = [
        Unit(CSRC / f"cpu/isa_{name}.cpp", [*compiler, *flags]) for name, flags in sets.items()
    ]
    return [*units, *(Unit(CSRC / f"cpu/{name}.cpp", compiler) for name in ("walk", "run"))]


def binding_unit(compiler: Sequence[str]) -> Unit:
    return Unit(CSRC / "python/module.cpp", [*compiler, "-DNDEBUG", *header_flags()])


def gpu_units(gpu: toolchain.GpuCompiler) -> list[Unit]:
    names = f'-DROPE_GPU_ARCHITECTURES="{" ".join(gpu.architectures)}"'
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", names, *gpu.flags, *header_flags()]
    return [Unit(source, [*gpu.command, *flags]) for source in GPU_SOURCES]


def build_extension(target: Path, folder: Path, gpu: toolchain.GpuCompiler | None) -> None:
    """Builds fused_rope._C at `target`, keeping its objects in `folder`."""
    cxx = toolchain.cxx()
    compiler = [*cxx, *HOST_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    first = gpu_units(gpu) if gpu else [Unit(CSRC / "gpu/absent.cpp", compiler)]
    link_flags = [*LINK_FLAGS, *(gpu.link_flags if gpu else [])]
    if sys.platform == "darwin":
        link_flags += ["-undefined", "dynamic_lookup"]
    link_flags += shlex.split(os.environ.get("LDFLAGS", ""))
    build(target, folder, [*first, binding_unit(compiler), *cpu_units(compiler)], cxx, link_flags)


def build(
    target: Path, folder: Path, units: list[Unit], linker: Sequence[str], link_flags: list[str]
) -> None:
    """Compiles and links whatever is out of date."""
    folder.mkdir(parents=True, exist_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = compiling $in",
        "rule link",
        f"  command = {_command(linker)} $in {_command(link_flags)} -o $out",
        "  description = linking $out",
    ]
    objects = [f"{unit.source.stem}.o" for unit in units]
    for unit, name in zip(units, objects, strict=True):
        lines += [f"build {name}: compile {_path(unit.source)}"]
        lines += [f"  compiler = {_command(unit.command)}"]
    lines.append(f"build {_path(target)}: link {' '.join(objects)}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    sys.stdout.flush()
    if subprocess.run([toolchain.ninja(), "-C", str(folder), *jobs]).returncode != 0:
        raise toolchain.BuildError(
            "compiling failed: see the messages above. If the GPU compiler is at fault and you "
            f"need no GPU kernels, set {toolchain.SWITCH}=cpu."
        )


def _command(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _path(path: Path) -> str:
    return str(path.resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
