"""Works out the shell command that rebuilds fused_rope with kernels for this machine's GPUs.

The warning that a device is running the slow reference ends with it.
"""

import importlib.metadata
import json
import shlex
import shutil
import sys
from pathlib import Path

import torch

from . import native


def remedy(device: torch.device, problem: str) -> str:
    if device.type != "cuda":
        return "For the kernels, use a CPU, CUDA or ROCm device."
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    if torch.version.hip:
        names = sorted({card.gcnArchName.split(":")[0] for card in cards})
        setup = f"FUSED_ROPE_BACKEND=hip PYTORCH_ROCM_ARCH={','.join(names)}"
        where = f"With the hipcc of ROCm {torch.version.hip.split('.')[0]} installed, run"
    else:
        names = sorted({f"{card.major}.{card.minor}" for card in cards})
        setup = f"FUSED_ROPE_BACKEND=cuda TORCH_CUDA_ARCH_LIST={','.join(names)}"
        where = "To mend that, run"
        if _needs_torchs_release(problem, names):
            folder = Path.home() / ".cache" / f"cuda-{torch.version.cuda}"
            conda = ["conda", "create", "-y", "-p", str(folder), "--override-channels"]
            conda += ["-c", "conda-forge", f"cuda-nvcc-impl={torch.version.cuda}"]
            setup = f"{shlex.join(conda)} && CUDA_HOME={shlex.quote(str(folder))} {setup}"
    pip = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir"
    source = _source()
    where += "" if source else " this in a clone of its source"
    return f"{where}:\n  {setup} {pip} {shlex.join(source or ['.'])}"


def _needs_torchs_release(problem: str, cards: list[str]) -> bool:
    """torch's own release of CUDA is sure to suit the driver and the cards. A rebuild would use the
    system's nvcc, or else fetch that of CUDA 13, which needs driver 580 and has dropped Volta."""
    has_cuda_12 = str(torch.version.cuda).startswith("12.")
    return "driver is too old" in problem or (
        has_cuda_12 and (not shutil.which("nvcc") or min(map(float, cards)) < 7.5)
    )


def _source() -> list[str] | None:
    """pip's arguments for the source that this copy was built from, if pip has noted one."""
    checkout = Path(native.kernels.__file__).parent.parent
    if (checkout / "csrc").is_dir():
        return ["-e", str(checkout)]
    for copy in importlib.metadata.distributions(name="fused-rope"):
        origin = json.loads(copy.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        if origin and not origin["url"].endswith(".whl"):
            return [origin["url"]]
    return None
