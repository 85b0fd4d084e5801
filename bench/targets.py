"""The speed targets, each a ratio between two contenders in the same case."""

from collections.abc import Iterator
from dataclasses import dataclass

from bench.cases import VARIANTS
from bench.measure import Result
from bench.rivals import RIVALS


@dataclass
class Verdict:
    case: str
    measure: str
    value: float
    limit: float
    is_upper_limit: bool

    @property
    def met(self) -> bool:
        return self.value <= self.limit if self.is_upper_limit else self.value >= self.limit


class Judge:
    """Yields nothing about a contender that did not run."""

    def __init__(self, result: Result, clock: str) -> None:
        self.result, self.clock, self.times = result, clock, getattr(result, clock)

    def _ratio(self, name: str) -> list[float]:
        if name not in self.times:
            return []
        return [self.times["fused_rope"].microseconds / self.times[name].microseconds]

    def within(self, limit: float, name: str) -> Iterator[Verdict]:
        for ratio in self._ratio(name):
            yield Verdict(str(self.result.case), f"{self.clock} time / {name}", ratio, limit, True)

    def faster(self, factor: float, name: str) -> Iterator[Verdict]:
        for ratio in self._ratio(name):
            label = f"{self.clock} speed-up over {name}"
            yield Verdict(str(self.result.case), label, 1 / ratio, factor, False)

    def bandwidth(self, share: float) -> Iterator[Verdict]:
        for ratio in self._ratio("copy_"):
            value = self.result.bytes_moved / self.result.copy_bytes / ratio
            yield Verdict(str(self.result.case), "share of copy_'s bandwidth", value, share, False)


def on_cpu(result: Result) -> Iterator[Verdict]:
    case, wall = result.case, Judge(result, "wall")
    near_copy = 1.15 if case.dtype == "float32" else 1.5
    limits = {
        ("forward", 1): {"clone": 1.5, "onnxruntime": 0.5},
        ("forward", 512): {"clone": near_copy, "onnxruntime": 1.0},
        ("inplace", 4096): {"copy_": near_copy, "onnxruntime": 1.0},
        ("forward", 4096): {"copy_": 2.5},
    }
    if case.shape == "llama" and (case.mode, case.tokens) in limits:
        for name, limit in limits[case.mode, case.tokens].items():
            yield from wall.within(limit, name)
        yield from wall.faster(5, "eager")
        yield from wall.faster(2, "compile")
    if case.shape in VARIANTS or case.shape == "llama":
        yield from wall.within(1.3, "plain case")


def on_gpu(result: Result) -> Iterator[Verdict]:
    case, wall, replay = result.case, Judge(result, "wall"), Judge(result, "replay")
    if case.tokens >= 16_384:
        yield from replay.bandwidth(0.98 if case.shape == "llama" else 0.95)
        for name in RIVALS:
            if name != "fused_rope" and name in result.replay:
                noise = result.replay["fused_rope"].spread + result.replay[name].spread
                yield from replay.within(1 + noise, name)
    if case.tokens <= 64 and case.mode in ("forward", "inplace"):
        yield from replay.within(1.25, "one element")
        yield from wall.faster(3, "liger")
        yield from wall.faster(3, "compile")
    if case.tokens <= 2048 and case.mode == "train":
        yield from wall.faster(2, "liger")


def linearity(results: list[Result]) -> Iterator[Verdict]:
    """Time per byte at ten times the tokens. A copy's own slows as it outgrows the caches."""
    ratios = {
        (r.case.mode, r.case.dtype, r.case.tokens): r.wall["fused_rope"].microseconds
        / r.wall["copy_"].microseconds
        for r in results
        if r.case.shape == "llama"
    }
    for (mode, dtype, tokens), ratio in ratios.items():
        if tokens == 40_960 and (mode, dtype, 4096) in ratios:
            growth = ratio / ratios[mode, dtype, 4096]
            yield Verdict(
                f"llama {mode} {dtype}", "growth, 4096 to 40960, / copy_'s", growth, 1.2, True
            )


def verdicts(results: list[Result], device: str) -> list[Verdict]:
    judge = on_gpu if device == "cuda" else on_cpu
    return [*(verdict for result in results for verdict in judge(result)), *linearity(results)]
