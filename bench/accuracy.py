"""Plots the error of cos and sin against position. Run `python -m bench.accuracy`."""

import argparse
import random
from pathlib import Path

import mpmath
import torch
from matplotlib.figure import Figure

from fused_rope import RotaryEmbedding

HEAD_DIM, BASE, SAMPLES, OCTAVES = 128, 10000, 64, 31


def exact(positions: list[int]) -> torch.Tensor:
    """cos then sin of every pair, `[positions, HEAD_DIM]`, from 40-digit arithmetic."""
    with mpmath.workdps(40):
        frequencies = [BASE ** (mpmath.mpf(-j) / HEAD_DIM) for j in range(0, HEAD_DIM, 2)]
        values = [[complex(mpmath.expj(p * f)) for f in frequencies] for p in positions]
    turned = torch.tensor(values, dtype=torch.complex128)
    return torch.cat((turned.real, turned.imag), dim=-1)


def computed(positions: torch.Tensor) -> dict[str, torch.Tensor]:
    rope = RotaryEmbedding(HEAD_DIM, base=BASE, layout="thd")
    # A pair (1, 0) turns into (cos, sin).
    probe = (torch.arange(HEAD_DIM, device=positions.device) < HEAD_DIM // 2).float()
    angles = positions[:, None].float() * rope.frequencies()[0].to(probe)
    return {
        "float32 angles": torch.cat((angles.cos(), angles.sin()), dim=-1),
        "RotaryEmbedding": rope(probe.expand(len(positions), 1, -1), positions=positions)[:, 0],
        "RotaryEmbedding.tables": torch.cat(rope.tables(positions), dim=-1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=Path("docs/images/accuracy.png"))
    arguments = parser.parse_args()

    generator = random.Random(0)
    ends = [2**octave for octave in range(1, OCTAVES + 1)]
    positions = [generator.randint(end // 2, end) for end in ends for _ in range(SAMPLES)]
    truth = exact(positions)

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, values in computed(torch.tensor(positions, device=arguments.device)).items():
        errors = (values.cpu() - truth).abs().view(OCTAVES, -1).amax(dim=1)
        axes.loglog(ends, errors.tolist(), marker=".", label=name)
        print(f"{name:24}{errors[16]:9.1e} near 2^17 {errors.max():9.1e} up to 2^{OCTAVES}")
    axes.axhline(1e-6, color="grey", linestyle="--", linewidth=1, label="guaranteed bound")
    axes.set(xlabel="position", ylabel="largest error of cos and sin")
    axes.set_title(f"Head size {HEAD_DIM}, base {BASE}, float32 results")
    axes.grid(alpha=0.3)
    axes.legend()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=100)


if __name__ == "__main__":
    main()
