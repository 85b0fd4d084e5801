"""Installing the way that users do, with the real compilers."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tools import wheel
from tools.builder import amd, extension, nvidia, toolchain

PIP = [sys.executable, "-m", "pip"]
# One card, and no time spent on optimising the host's code.
QUICK = {"TORCH_CUDA_ARCH_LIST": "9.0", "CXXFLAGS": "-O0"}


def run(*command, cwd, check=True, **variables):
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert (result.returncode == 0) == check, result.stdout
    return result.stdout


def test_a_gpu_compiler_that_fails_fails_the_build(tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text('#!/bin/sh\ncase "$*" in *gpu/*.cu*) echo out of order; exit 1;; esac')
    nvcc.chmod(0o755)
    folders = ["--build-temp", tmp_path / "objects", "--build-lib", tmp_path / "lib"]
    settings = QUICK | {"MAX_JOBS": "1", "CUDA_HOME": str(tmp_path), toolchain.SWITCH: "cuda"}
    output = run(
        sys.executable,
        "setup.py",
        "build_ext",
        *folders,
        cwd=extension.ROOT,
        check=False,
        **settings,
    )
    assert "out of order" in output and "FUSED_ROPE_BACKEND=cpu" in output
    assert not list(tmp_path.glob("lib/**/*.so"))


@pytest.fixture
def checkout(tmp_path):
    """The working tree's sources, with nothing built."""
    ignored = shutil.ignore_patterns(".*", "build", "results", "*.so", "*.egg-info", "__pycache__")
    return shutil.copytree(extension.ROOT, tmp_path / "a checkout", ignore=ignored)


@pytest.mark.slow
def test_an_sdist_builds_a_wheel_with_no_network(checkout, tmp_path):
    run(sys.executable, "setup.py", "sdist", "-d", tmp_path, cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("csrc/gpu/launch.cu") for name in archive.getnames())
    pip = [*PIP, "wheel", "-v", "--no-index", "--no-deps", "--no-build-isolation"]
    output = run(
        *pip, "--no-cache-dir", sdist, cwd=tmp_path, FUSED_ROPE_BACKEND="cpu", CXXFLAGS="-O0"
    )
    assert "building the CPU kernels only" in output
    (built,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert "fused_rope/py.typed" in names and all(name.startswith("fused_rope") for name in names)
    # From inside the unbuilt checkout, where people will run it.
    script = (
        "import fused_rope._core.native as n; print(n.kernels.__file__, n.kernels.gpu_platform)"
    )
    output = run(sys.executable, "-c", script, cwd=checkout, PYTHONPATH=str(tmp_path / "site"))
    assert str(tmp_path / "site") in output and output.endswith("None\n")


@pytest.mark.slow
def test_an_isolated_build_for_amd_compiles_links_and_loads(checkout, tmp_path):
    """Needs hipcc. Debian's is in hipcc, libamdhip64-dev and rocm-device-libs."""
    site = tmp_path / "site"
    settings = {toolchain.SWITCH: "hip", "PYTORCH_ROCM_ARCH": "gfx90a", "CXXFLAGS": "-O0"}
    pip = [*PIP, "install", "--no-deps", "--no-cache-dir", "--target", site]
    run(*pip, checkout, cwd=tmp_path, **settings)
    (library,) = site.glob("fused_rope/_C*.so")
    assert b"amdgcn-amd-amdhsa--gfx90a" in library.read_bytes()
    # In the kernels' metadata, each one's bytes of scratch memory follow this key.
    assert set(re.findall(rb"\.private_segment_fixed_size(.)", library.read_bytes(), re.S)) == {
        b"\0"
    }
    script = "from fused_rope import _C as k; print(k.gpu_platform, k.gpu_architectures)"
    assert run(sys.executable, "-c", script, cwd=site).endswith("hip gfx90a\n")


@pytest.mark.slow
def test_assertions_on_amd_name_their_fault_if_the_build_asks(tmp_path, monkeypatch):
    source = tmp_path / "one.cu"
    source.write_text(
        '#include "gpu/platform.h"\n__global__ void one(int* x) { ROPE_ASSERT(*x, "x is nil"); }'
    )
    for asked in ("1", ""):
        monkeypatch.setenv("USE_ROCM_KERNEL_ASSERT", asked)
        command = extension.gpu_units(amd.compiler(amd.find(), "gfx90a"))[0].command
        code = run(*command, "--cuda-device-only", "-S", source, "-o", "-", cwd=tmp_path)
        assert "s_trap" in code
        assert ("x is nil" in code) == ("hostcall" in code) == bool(asked)


@pytest.fixture
def no_toolkit(checkout, tmp_path):
    """The variables of a machine that has no nvcc, and a checkout that looks for none elsewhere."""
    source = checkout / "tools" / "builder" / "nvidia.py"
    source.write_text(source.read_text().replace(nvidia.USUAL_HOME, str(tmp_path / "nothing")))
    programs = tmp_path / "programs"
    programs.mkdir()
    for folder in os.get_exec_path():
        for program in Path(folder).glob("*"):
            if program.name != "nvcc" and not (programs / program.name).is_symlink():
                (programs / program.name).symlink_to(program)
    return {"PATH": str(programs), "CUDA_HOME": "", "CUDA_PATH": "", toolchain.SWITCH: ""}


def assert_passes_its_check_with_cuda_kernels(site):
    output = run(sys.executable, "-m", "fused_rope", cwd=site)
    assert "GPU kernels: cuda 9.0" in output and "matches the reference" in output


@pytest.mark.slow
def test_pip_brings_nvcc_to_a_build_from_a_git_url(checkout, no_toolkit, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        run(*git, *command, cwd=checkout)
    pip = [*PIP, "install", "-v", "--no-deps", "--no-cache-dir", "--target", tmp_path / "site"]
    output = run(*pip, f"git+{checkout.as_uri()}", cwd=tmp_path, **no_toolkit, **QUICK)
    assert re.search(r"the GPU compiler is .*/nvidia/cu13/bin/nvcc", output)
    assert_passes_its_check_with_cuda_kernels(tmp_path / "site")


@pytest.mark.slow
def test_a_failed_download_of_nvcc_shows_the_way_out(checkout, no_toolkit, tmp_path):
    source = checkout / "tools" / "builder" / "nvidia.py"
    source.write_text(source.read_text().replace(nvidia.WHEELS, "cuda-toolkit[nvcc]==0.0.0"))
    output = run(*PIP, "wheel", "--no-deps", checkout, cwd=tmp_path, check=False, **no_toolkit)
    assert "set.CUDA_HOME.or.set.FUSED_ROPE_BACKEND.to.cpu" in output


@pytest.mark.slow
def test_the_oldest_cuda_builds(checkout, tmp_path):
    """Needs micromamba."""
    package = f"cuda-nvcc-impl={nvidia.OLDEST_RELEASE}.0"
    run("micromamba", "create", "-y", "-p", "./cuda", "-c", "conda-forge", package, cwd=tmp_path)
    pip = [*PIP, "install", "-v", "--no-deps", "--no-build-isolation", "--target", "site"]
    output = run(*pip, checkout, cwd=tmp_path, CUDA_HOME=str(tmp_path / "cuda"), **QUICK)
    assert f"the GPU compiler is {tmp_path}/cuda/bin/nvcc" in output
    assert_passes_its_check_with_cuda_kernels(tmp_path / "site")


BESIDE_TORCH = """
import os, pathlib, pytest, torch
from fused_rope import _C, fused_rope

torch.set_num_threads(3)
x = torch.ones(1, 512, 32, 128).sin()  # starts torch's threads
threads = os.listdir("/proc/self/task")
fused_rope(x, base=1e4)
assert _C.threaded and os.listdir("/proc/self/task") == threads
loaded = pathlib.Path("/proc/self/maps").read_text().splitlines()
(openmp,) = {line.split(maxsplit=5)[5] for line in loaded if "libgomp" in line}
assert openmp.startswith(os.path.realpath(torch.__path__[0])), openmp
with pytest.raises(ValueError, match="cannot run"):  # thrown by the wheel's own C++ library
    _C.select_instruction_set("none")
"""


@pytest.mark.slow
def test_make_wheel_gives_one_that_needs_only_torch(checkout, tmp_path):
    """Needs micromamba. Of the architectures it builds the oldest, which no other test does."""
    oldest = wheel.ARCHITECTURES.split()[0]
    make = ["make", "wheel", f"PYTHON={sys.executable}", f"ARGS=--architectures {oldest}"]
    run(*make, cwd=checkout, CXXFLAGS="--only-for-this-machine", FUSED_ROPE_BACKEND="cpu")
    (built,) = checkout.glob("dist/*-manylinux_2_28_x86_64.whl")
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--no-index", "--target", site, built, cwd=tmp_path, PATH="")
    (library,) = site.glob("**/*.so*")
    assert "PATH)" not in run("readelf", "--dynamic", library, cwd=site)  # RPATH or RUNPATH
    output = run(sys.executable, "-m", "fused_rope", cwd=site, PATH="")
    assert f"GPU kernels: cuda {oldest}" in output and "matches the reference" in output
    run(sys.executable, "-c", BESIDE_TORCH, cwd=site, PATH="")


@pytest.mark.slow
def test_the_release_workflow_is_valid(tmp_path):
    """Needs micromamba."""
    run(
        "micromamba",
        "create",
        "-y",
        "-p",
        "./lint",
        "-c",
        "conda-forge",
        "actionlint",
        cwd=tmp_path,
    )
    run(tmp_path / "lint/bin/actionlint", ".github/workflows/release.yml", cwd=extension.ROOT)
