"""The command of each step. A step is given its seconds, and yields its name and its outcome."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools import ROOT
from tools.gpu_check import job, outcomes, progress, record
from tools.gpu_check.machine import NO_CARD, Machine
from tools.gpu_check.outcomes import NOT_RUN, Outcome

Outcomes = Iterator[tuple[str, Outcome]]

TEST_PACKAGES = ("hypothesis", "mpmath", "numpy", "parameterized", "pytest")
MODEL_PACKAGES = ("transformers", "diffusers")  # without one, only its test of `patch` is left out
# For each of compute-sanitizer's tools, words from the names of the tests that it watches.
SANITIZED = {
    "memcheck": [
        *("over_read", "neighbours", "outside", "any_step", "padding", "float8_keys", "more_tokens")
    ],
    "racecheck": [
        *("channels_that_do_not_rotate", "each_source_of_angles", "gradients_are_the_same"),
        "specialised_kernels",
    ],
}
KERNEL_NAMESPACE = "4rope3gpu"  # rope::gpu, as it appears in a mangled name
_USES_A_GPU = re.compile(r'mark\.gpu|each_device|fixtures\(.*"backend"|def test\w*\([^)]*\bbackend')


def gpu_test_files() -> list[str]:
    """The others are not even imported, since they need packages that a GPU machine may lack.

    Those that tell most about a card come first, and the slow tests of torch.compile come last.
    """
    order = {"test_gpu.py": -3, "test_patched_models.py": -2, "kernels": -1, "composition": 1}
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    paths.sort(key=lambda path: order.get(path.name, order.get(path.parent.name, 0)))
    return [str(path.relative_to(ROOT)) for path in paths if _USES_A_GPU.search(path.read_text())]


@dataclass
class Steps:
    machine: Machine
    out: Path
    scratch: Path

    @property
    def rehearsing(self) -> bool:
        return self.machine.card is NO_CARD

    @property
    def progress_file(self) -> Path:
        return self.out / progress.NAME

    def build(self, seconds: float) -> Outcomes:
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        yield "build", outcomes.of_command(self._run(command, "checks.log", seconds))

    def self_check(self, seconds: float) -> Outcomes:
        ending = self._run([sys.executable, "-m", "fused_rope"], "checks.log", seconds)
        yield "self-check", outcomes.of_command(ending)

    def tests(self, seconds: float) -> Outcomes:
        """The tests in parallel, and meanwhile some of them under compute-sanitizer."""
        command, parallel = self._pytest(), not self.machine.import_errors(["xdist"])
        if parallel:
            workers = str(self.machine.test_workers())
            command += ["-p", "xdist.plugin", "-n", workers, "--dist", "loadgroup"]
        deadline = time.monotonic() + seconds
        with self._start_tests("tests", command, "tests.log", seconds) as wait:
            sanitized = {}
            for tool, share in zip(SANITIZED, (0.65, 1), strict=True):
                sanitized[tool] = self._sanitize(tool, share * (deadline - time.monotonic()))
            outcome = outcomes.of_tests(wait(), record.read(self.progress_file, "tests"))
        if not parallel:
            outcome.notes.append("one at a time, since pytest-xdist is not installed")
        yield "tests", outcome
        yield from sanitized.items()

    def bench(self, seconds: float) -> Outcomes:
        device, cases = "cuda", ["--quick", "--rounds", "11"]
        if self.rehearsing:
            device, cases = "cpu", ["--shape", "llama", "cache", "--mode", "forward"]
            cases += ["--dtype", "bfloat16", "--tokens", "1"]
        # The last case to start must have time to compile and to end.
        ending = self._time(["bench", "--device", device, *cases], seconds, margin=30)
        yield "bench", outcomes.of_bench(ending, self.out / f"bench-{device}.json")

    def tune(self, seconds: float) -> Outcomes:
        if self.rehearsing:
            yield "tune", Outcome(NOT_RUN, "needs a GPU")
        else:
            ending = self._time(["bench.tune"], seconds, margin=15)
            yield "tune", outcomes.of_tune(ending, self.out / "tune.json")

    def _sanitize(self, tool: str, seconds: float) -> Outcome:
        command = self._pytest(" or ".join(SANITIZED[tool]))
        if self.machine.card.platform != "cuda":
            return Outcome(NOT_RUN, "compute-sanitizer is for CUDA only")
        if not self.rehearsing:
            if not (sanitizer := self.machine.sanitizer()):
                return Outcome(NOT_RUN, "compute-sanitizer is not installed")
            command = [
                *(sanitizer, "--tool", tool, "--error-exitcode", "1"),
                *("--kernel-name", f"kns={KERNEL_NAMESPACE}"),  # torch's own run at full speed
                *("--launch-timeout", "0"),  # importing torch can outlast the default
                *("--report-api-errors", "no"),  # libraries provoke some, to see what a driver has
                *command,
            ]
        # torch's caching allocator would hide a stray access inside one of its blocks.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        with self._start_tests(tool, command, "checks.log", seconds, **uncached) as wait:
            outcome = outcomes.of_sanitizer(wait(), record.read(self.progress_file, tool))
        if outcome.state == NOT_RUN:  # the tests failed because it could not watch them
            progress.forget(self.progress_file, tool)
        if self.rehearsing:
            outcome.headline += " (its tests alone, without compute-sanitizer)"
        return outcome

    def _pytest(self, words: str = "") -> list[str]:
        wanted = [f"({words})"] if words else []
        if self.rehearsing:
            wanted.append("emulated and not full")
        return [
            *(sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=10"),
            *("--continue-on-collection-errors", "-p", record.__name__, *gpu_test_files()),
            *("-m", "kernels" if self.rehearsing else "gpu", "-k", " and ".join(wanted)),
        ]

    @contextmanager
    def _start_tests(
        self, topic: str, command: list[str], log: str, seconds: float, **settings: str
    ) -> Iterator[Callable[[], job.Ending]]:
        """Starts the tests that no earlier run finished. It gives a function to wait for them."""
        earlier = record.read(self.progress_file, topic)
        if earlier.passed and not earlier.unfinished:
            yield lambda: job.Ending(0, "")
            return
        settings |= record.environment(self.progress_file, topic, self.scratch) | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else the machine has is not ours
            # The workers fill the cores already.
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        with self._start(command, log, seconds, **settings) as running:
            yield running.wait

    def _time(self, module: list[str], seconds: float, margin: float) -> job.Ending:
        limit = ["--seconds", str(int(max(seconds - margin, seconds / 3, 1)))]
        command = [sys.executable, "-m", *module, *limit, "--resume", "--out", str(self.out)]
        return self._run(command, "checks.log", seconds)

    def _start(
        self, command: list[str], log: str, seconds: float, **settings: str
    ) -> AbstractContextManager[job.Job]:
        return job.started(command, self.out / log, seconds, self.machine.environment | settings)

    def _run(self, command: list[str], log: str, seconds: float) -> job.Ending:
        with self._start(command, log, seconds) as running:
            return running.wait()
