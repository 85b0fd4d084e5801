"""Results as text and JSON."""

import dataclasses
import json
import platform
import re
from pathlib import Path

import torch

from bench.measure import Result
from bench.targets import Verdict
from bench.yardsticks import COPIES, fastest_copy
from fused_rope._core import native


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = model[1] if model else platform.machine()
    vectors = native.kernels.instruction_sets()[0]
    return f"{name}, {vectors}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def table(result: Result) -> str:
    """Bandwidth is by graph replay on a GPU. Every contender is credited with the ideal bytes."""
    times = result.replay or result.wall
    copy = fastest_copy(times)
    replay = f"{'replay us':>20}" if result.replay else ""
    lines = [f"  {'':<12}{'wall us':>20}{replay}{'GB/s':>9}{'of copy':>9}{'peak MB':>10}"]
    for name in result.wall:
        line = f"  {name:<12}"
        for clock in filter(None, (result.wall, result.replay)):
            t = clock.get(name)
            line += f"{t.microseconds:>13.2f} ±{t.spread / 2:>5.1%}" if t else " " * 20
        if copy and name in times and name not in ("one element", "plain case"):
            moved = result.copy_bytes if name in (*COPIES, "clone") else result.bytes_moved
            rate = moved / times[name].microseconds
            copy_rate = result.copy_bytes / times[copy].microseconds
            line += f"{rate / 1e3:>9.1f}{rate / copy_rate:>9.0%}"
        else:
            line += " " * 18
        if name in result.peak_bytes:
            line += f"{result.peak_bytes[name] / 1e6:>10.2f}"
        lines.append(line.rstrip())
    if "no rope" in times:
        bare = times["no rope"].microseconds
        added = (f"{n} {t.microseconds - bare:.2f} us" for n, t in times.items() if n != "no rope")
        lines.append(f"  added to the layer: {', '.join(added)}")
    lines += [f"  {name:<12}FAILED {reason}" for name, reason in result.failures.items()]
    return "\n".join(lines)


def summary(verdicts: list[Verdict]) -> str:
    lines = [
        f"{'met ' if v.met else 'MISS'}  {v.case:<38}{v.measure:<34}{v.value:>7.2f}  "
        f"{'<=' if v.is_upper_limit else '>='} {v.limit:.3g}"
        for v in verdicts
    ]
    return "\n".join([*lines, f"{sum(v.met for v in verdicts)} of {len(verdicts)} targets met"])


def write_json(path: Path, content: dict[str, object], verdicts: list[Verdict]) -> None:
    content = content | {
        "targets": [dataclasses.asdict(verdict) | {"met": verdict.met} for verdict in verdicts],
    }
    path.write_text(json.dumps(content, indent=1) + "\n")
