"""Builds in place for this machine's GPU, then runs the self-check, the GPU tests,
compute-sanitizer, the benchmark and the sweep of launch choices. It needs no network.

WHEELS names a folder of wheels to use besides what this Python has, such as parameterized or
liger-kernel.
"""

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tools.gpu_check import job, machine, outcomes, progress
from tools.gpu_check.outcomes import CUT_SHORT, FAILED, NOT_RUN, PASSED, Outcome
from tools.gpu_check.steps import MODEL_PACKAGES, SANITIZED, TEST_PACKAGES, Steps

# The steps after the build, in order. They share out the time that is left in these proportions,
# so one that hangs cannot starve the rest, and what one does not use goes to those after it.
SHARES = {"self-check": 1.5, "tests": 4.5, "bench": 4, "tune": 1}
ORDER = ("build", "self-check", "tests", *SANITIZED, "bench", "tune")  # of the summary
LEAST_SECONDS = 15  # with less, a step would hardly get past importing torch
RESULTS = (
    *("summary.txt", "checks.log", "tests.log", "tune.json", progress.NAME),
    *(f"bench-{device}.{kind}" for device in ("cuda", "cpu") for kind in ("json", "png")),
    *(f"headline-{device}.png" for device in ("cuda", "cpu")),
)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/gpu_check.sh", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path("results/gpu-check"), help="for the results")
    add("--rehearse", action="store_true", help="with no GPU, on the emulator and the CPU")
    add("--resume", action="store_true", help="go on from the results that are in the folder")
    add("--seconds", type=int, default=540, help="end within this long (default: 540)")
    add("--skip", action="append", choices=list(SHARES), default=[], help="may be repeated")
    return parser.parse_args(arguments)


def check_packages(here: machine.Machine) -> None:
    """Says what the tests lack before any time goes into the build. It exits if none could run."""
    errors = here.import_errors([*TEST_PACKAGES, *MODEL_PACKAGES])
    for name, error in errors.items():
        loss = "no test can run" if name in TEST_PACKAGES else "`patch` will not run on its model"
        print(f"{name} cannot be imported ({error}), so {loss}.", flush=True)
    advice = "Install what is missing, or set WHEELS to a folder that has its wheels"
    if errors.keys() & TEST_PACKAGES:
        sys.exit(f"Nothing was built. {advice}, or pass --skip tests.")
    if errors:
        print(f"{advice}. The rest goes on.", flush=True)


def prepare(folder: Path, fingerprint: str, resume: bool) -> None:
    """Clears an earlier run's results from the folder, unless this run goes on from them."""
    path = folder / progress.NAME
    if resume and (earlier := progress.read(path, "fingerprint")):
        if earlier != [[fingerprint]]:
            sys.exit(f"Cannot resume: {folder} is from {earlier[0][0]}, and this is {fingerprint}.")
        return
    if resume:
        print(f"{folder} has nothing to go on from, so this run starts at the beginning.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in RESULTS:
        (folder / name).unlink(missing_ok=True)
    progress.note(path, "fingerprint", fingerprint)


def check(steps: Steps, skipped: list[str], deadline: float) -> int:
    saved = progress.read(steps.progress_file, "step")
    earlier = {name: Outcome(*fields) for name, *fields in saved}
    passed = {name for name, outcome in earlier.items() if outcome.state == PASSED}
    if not passed >= SANITIZED.keys():  # they are part of that step
        passed.discard("tests")
    # The build always runs, since this may be another machine. On the same one it is up to date.
    todo = ["build", *(name for name in SHARES if name not in (*skipped, *passed))]
    results = {name: outcome for name, outcome in earlier.items() if name != "build"}

    def summary() -> str:
        unwanted = dict.fromkeys(skipped, Outcome(NOT_RUN, "left out by --skip"))
        every = dict.fromkeys(todo, Outcome(NOT_RUN, "not reached")) | unwanted | results
        text = outcomes.summary(steps.machine.card.name, {n: every[n] for n in ORDER if n in every})
        (steps.out / "summary.txt").write_text(text)
        return text

    def keep(step: str, outcome: Outcome) -> None:
        results[step] = outcomes.after(results.get(step), outcome)
        progress.note(steps.progress_file, "step", step, *dataclasses.astuple(results[step]))
        print(outcomes.status(step, results[step]), flush=True)

    for i, name in enumerate(todo):
        summary()  # before each step, so that there is one even if this process is killed
        seconds = left = deadline - time.monotonic() - 2 * job.GRACE_SECONDS
        if name != "build":
            share = SHARES[name] / sum(SHARES[later] for later in todo[i:])
            seconds = max(left * share, LEAST_SECONDS)
        if name != "build" and results["build"].state != PASSED:
            results.setdefault(name, Outcome(NOT_RUN, "there is no build"))
        elif left < LEAST_SECONDS:
            results.setdefault(name, Outcome(NOT_RUN, "out of time"))
        else:
            print(f"== {name}, for at most {seconds:.0f} of the {left:.0f} s left", flush=True)
            try:
                for step, outcome in getattr(steps, name.replace("-", "_"))(seconds):
                    keep(step, outcome)
            except Exception:  # a fault in this tool must not cost the later steps either
                keep(name, Outcome(FAILED, notes=traceback.format_exc().splitlines()[-4:]))

    failed = outcomes.failures(results)
    print(f"\n{summary()}\nResults are in {steps.out}. Failed: {', '.join(failed) or 'nothing'}")
    if any(o.state == CUT_SHORT or o.headline == "out of time" for o in results.values()):
        print("Time ran out for some steps. To go on with them, run this again with --resume.")
    return int(bool(failed))


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    deadline = time.monotonic() + options.seconds
    wheels = os.environ.get("WHEELS")
    extra_paths = [machine.install_wheels(wheels)] if wheels else []
    card = machine.NO_CARD if options.rehearse else machine.find_card()
    print(card.name, flush=True)
    here = machine.Machine(card, extra_paths)
    if "tests" not in options.skip:
        check_packages(here)
    prepare(options.folder, here.fingerprint(), options.resume)
    with tempfile.TemporaryDirectory() as scratch:
        return check(Steps(here, options.folder, Path(scratch)), options.skip, deadline)


if __name__ == "__main__":
    # As exceptions, these end the running step too. Setting SIGINT also lets the steps receive it
    # when a shell has started this process in the background, with that signal ignored.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
