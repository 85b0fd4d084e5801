"""Times fused_rope beside a plain copy and its rivals. docs/performance.md gives the method."""

import argparse
import importlib.util
import itertools
import sys
from pathlib import Path

import torch

from bench import cases, report, runner, targets
from bench.measure import Result, measure
from bench.rivals import RIVALS
from bench.runner import positive


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shape", nargs="+", choices=list(cases.SHAPES), default=list(cases.SHAPES))
    add("--mode", nargs="+", choices=cases.MODES, help="default: all, but no layers on a CPU")
    add(
        "--dtype",
        nargs="+",
        choices=cases.DTYPES,
        help="default: bfloat16; eager on a CPU, float32 too",
    )
    add("--tokens", nargs="+", type=positive, help="default: sizes that suit each shape and mode")
    add("--rivals", nargs="*", choices=list(RIVALS), default=list(RIVALS))
    add("--quick", action="store_true", help="only the cases that have a target")
    add("--rounds", type=positive, default=21, help="samples of each contender (default: 21)")
    add("--seconds", type=positive, help="start no case after this long")
    add("--resume", action="store_true", help="keep the results in --out, and run the other cases")
    add("--out", type=Path, default=Path("results"), help="the folder for the JSON and the plots")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    return options


def chosen_cases(options: argparse.Namespace) -> list[cases.Case]:
    on_gpu = options.device == "cuda"
    modes = options.mode or cases.usual_modes(on_gpu)
    every = [
        cases.Case(shape, mode, dtype, tokens)
        for shape, mode in itertools.product(options.shape, modes)
        for dtype in options.dtype or cases.usual_dtypes(shape, mode, on_gpu)
        for tokens in options.tokens or cases.usual_tokens(shape, mode, on_gpu, options.quick)
    ]
    return sorted(filter(cases.Case.is_possible, every), key=cases.Case.urgency)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    device, todo = options.device, chosen_cases(options)
    if not todo:
        sys.exit("no case matches: give --tokens")
    run = runner.Run[Result](todo, options.seconds)
    runner.prepare(device)
    wanted = {
        name: rival
        for name, rival in RIVALS.items()
        if device in rival.devices and name in ("fused_rope", *options.rivals)
    }
    rivals = {name: rival for name, rival in wanted.items() if rival.is_installed()}
    missing = [name for name in wanted if name not in rivals]
    hardware, path = report.hardware(device), options.out / f"bench-{device}.json"
    about: dict[str, object] = {"hardware": hardware, "not_installed": missing}
    print(f"{hardware}\nnot installed: {', '.join(missing) or 'none'}")
    if options.resume:
        run.resume(path, hardware, Result)

    def work(case: cases.Case) -> Result:
        print(f"\n[{todo.index(case) + 1}/{len(todo)}] {case} tokens", flush=True)
        return measure(case, device, rivals, options.rounds)

    def save() -> None:
        verdicts = targets.verdicts(run.results, device)
        report.write_json(path, about | run.as_json(), verdicts)

    options.out.mkdir(parents=True, exist_ok=True)
    for result in run.each(work, save):
        print(report.table(result), flush=True)
    print("", *run.omissions(), report.summary(targets.verdicts(run.results, device)), sep="\n")
    if importlib.util.find_spec("matplotlib"):
        from bench import plots

        plots.draw(options.out, device, hardware, run.results)
    else:
        print("no plot: matplotlib is not installed")
    print(f"results are in {options.out}")
    return int(not run.succeeded())


if __name__ == "__main__":
    sys.exit(main())
