"""make wheel: builds a wheel that installs with no compiler on any x86-64 Linux that torch runs on.

Everything that builds it, Python and its headers included, comes from conda-forge and is thrown
away afterwards. So nothing of this machine's reaches the wheel, and no container is needed.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import ROOT

GLIBC = "2.28"  # that of torch's own wheels
PLATFORM = f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
# 12.8 is the first release that knows Blackwell, and its runtime starts on drivers for 12 and 13.
COMPILERS = ("cuda-nvcc-impl=12.8", "gxx_impl_linux-64=12", f"sysroot_linux-64={GLIBC}")
PACKAGING = ("python-build", "wheel", "patchelf", "auditwheel")
# A build from source leaves Ada to run Ampere's code. Here it has its own, for the hardware's
# float8 conversion, because the user of a wheel cannot ask for that.
ARCHITECTURES = "7.5 8.0 8.9 9.0 10.0 12.0+PTX"


def _run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, env=os.environ | variables, check=True)


def _fetch_tools(prefix: Path, python: str) -> None:
    channel = ("--override-channels", "--channel", "conda-forge")
    packages = (f"python={python}", *COMPILERS, *PACKAGING)
    _run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, *packages)


def _compile(prefix: Path, architectures: str, folder: Path) -> Path:
    """Builds from a new sdist, so that no earlier build in the checkout can leave files behind."""
    _run(
        *(prefix / "bin/python", "-m", "build", "--outdir", folder, ROOT),
        FUSED_ROPE_BACKEND="cuda",
        CUDA_HOME=str(prefix),
        TORCH_CUDA_ARCH_LIST=architectures,
        CXX=str(prefix / "bin/x86_64-conda-linux-gnu-g++"),
        # This g++ calls a few functions that the libstdc++ of the oldest systems does not have.
        LDFLAGS="-static-libstdc++",
        # The caller's flags, such as -march=native, are for the caller's machine.
        CXXFLAGS="",
        NVCC_PREPEND_FLAGS="",
        NVCC_APPEND_FLAGS="",
    )
    return next(folder.glob("*.whl"))


def _remove_search_path(prefix: Path, wheel: Path) -> None:
    """conda-forge's g++ has all that it links look for libraries in the compiler's own folder."""
    unpacked = wheel.parent / "unpacked"
    _run(prefix / "bin/wheel", "unpack", "--dest", unpacked, wheel)
    (contents,) = unpacked.iterdir()
    _run(prefix / "bin/patchelf", "--remove-rpath", *contents.glob("fused_rope/_C.*.so"))
    _run(prefix / "bin/wheel", "pack", "--dest-dir", wheel.parent, contents)


def _check_and_tag(prefix: Path, wheel: Path, folder: Path) -> None:
    """auditwheel fails if the wheel needs a symbol that the oldest systems do not have."""
    _run(
        *(prefix / "bin/auditwheel", "repair", "--plat", PLATFORM, "--only-plat"),
        *("--wheel-dir", folder, wheel),
        PATH=f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.wheel",
        description="Builds a manylinux wheel with CPU and CUDA kernels.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    running = "{}.{}".format(*sys.version_info)
    parser.add_argument("--python", default=running, help="the version to build for")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="as TORCH_CUDA_ARCH_LIST")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the wheel's folder")
    arguments = parser.parse_args()
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("Wheels are built on x86-64 Linux only. Elsewhere, run `pip install .`")
    if not shutil.which("micromamba"):
        sys.exit("The compilers are fetched with micromamba, which is not on PATH: install it.")
    with tempfile.TemporaryDirectory(prefix="fused-rope-wheel-") as scratch:
        prefix = Path(scratch, "tools")
        _fetch_tools(prefix, arguments.python)
        wheel = _compile(prefix, arguments.architectures, Path(scratch, "built"))
        _remove_search_path(prefix, wheel)
        _check_and_tag(prefix, wheel, arguments.out)


if __name__ == "__main__":
    main()
