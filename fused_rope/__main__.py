"""python -m fused_rope: says what was built, checks each back end and times it.

It exits with 1 if a result is wrong, or if torch has a GPU that the kernels cannot use.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import fused_rope
from ._core import native, remedy
from .reference import rope

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _backends() -> Iterator[tuple[str, str, str | None]]:
    """Selects each back end in turn, and yields its name, its device and why it cannot be used."""
    instruction_sets = native.kernels.instruction_sets()
    for name in instruction_sets:
        native.kernels.select_instruction_set(name)
        yield f"cpu ({name})", "cpu", None
    native.kernels.select_instruction_set(instruction_sets[0])
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name, device = f"cuda:{index} ({torch.cuda.get_device_name(index)})", f"cuda:{index}"
        yield name, device, native.kernels.device_problem(torch.empty(1, device=device))


def _calls(device: str) -> Iterator[dict[str, Any]]:
    cos, sin = torch.rand(2, 40, 96, device=device)
    positions = torch.randint(40, (2, 9), device=device)
    yield {"base": 10_000.0, "offset": 100}
    yield {"cos": cos[:, :48], "sin": sin[:, :48], "positions": positions}
    yield {"cos": cos[:, :46], "sin": sin[:, :46], "rotary_dim": 46, "layout": "sbhd"}


def _mismatches(device: str) -> Iterator[str]:
    """Compares results and gradients with the reference in float64."""

    def run(function: Callable[..., Any], xs: list[Tensor], **keywords: Any) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in xs]
        ys = function(*leaves, **keywords)
        return [*ys, *torch.autograd.grad(ys, leaves, xs)]

    for dtype, interleaved, keywords in itertools.product(_DTYPES, (False, True), _calls(device)):
        xs = [torch.rand(2, 9, heads, 96, device=device).to(dtype) for heads in (5, 2)]
        results = run(fused_rope, xs, interleaved=interleaved, **keywords)
        exact = run(rope, [x.double() for x in xs], interleaved=interleaved, **keywords)
        rtol, atol = torch.finfo(dtype).eps / 2, 1e-12 if dtype == torch.float64 else 1e-6
        for result, wanted in zip(results, exact, strict=True):
            if not torch.allclose(result.double(), wanted, rtol, atol):
                yield f"{dtype}, interleaved={interleaved}, with {', '.join(keywords)}"
                break


def _microseconds(function: Callable[[], object], device: str) -> float:
    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        if device != "cpu":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / calls

    seconds(2)
    calls = max(int(0.01 / seconds(2)), 1)
    return min(seconds(calls) for _ in range(5)) * 1e6


def _timing(device: str, tokens: int) -> str:
    q, k = (torch.randn(1, tokens, h, 128, device=device).bfloat16() for h in (32, 8))
    ours = _microseconds(lambda: fused_rope(q, k, base=500_000.0), device)
    clone = _microseconds(lambda: (q.clone(), k.clone()), device)
    reference = _microseconds(lambda: rope(q, k, base=500_000.0), device)
    return f"{tokens:>6} tokens {ours:9.1f} us  (clone {clone:.1f}, reference {reference:.1f})"


def _main() -> int:
    kernels = native.kernels
    threads = (
        f"{torch.get_num_threads()} threads"
        if kernels.threaded
        else "1 thread (torch has no OpenMP)"
    )
    gpu = f"{kernels.gpu_platform} {kernels.gpu_architectures}" if kernels.gpu_platform else None
    print(f"fused_rope on torch {torch.__version__}")
    print(f"CPU kernels: {', '.join(kernels.instruction_sets())}; {threads}")
    print(f"GPU kernels: {gpu or 'none were built'}")
    if not torch.cuda.is_available():
        print("torch finds no GPU, so none is checked")
    print("Times are for 32 + 8 heads of 128 in bfloat16.\n")
    torch.manual_seed(0)
    failed = False
    for name, device, problem in _backends():
        if problem:
            failed = True
            print(f"{name}: NOT USABLE, so calls run the slow reference: {problem}.")
            print(remedy(torch.device(device), problem))
            continue
        mismatches = list(_mismatches(device))
        failed = failed or bool(mismatches)
        print(f"{name}: {'MISMATCH' if mismatches else 'matches the reference'}")
        sizes = (1, 512) if device == "cpu" else (1, 16_384)
        for line in mismatches or [_timing(device, tokens) for tokens in sizes]:
            print(f"  {line}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main())
