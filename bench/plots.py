"""Results as pictures."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.cases import Case
from bench.measure import Result
from bench.yardsticks import fastest_copy

PANELS = {
    Case("llama", "forward", "bfloat16", 16_384): "RoPE, 16,384 tokens",
    Case("qwen3", "forward", "bfloat16", 16_384): "RMSNorm and RoPE, 16,384 tokens",
    Case("llama", "forward", "bfloat16", 1): "RoPE, 1 token",
}
LABELS = {
    "fused_rope": "fused_rope",
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "hub": "Hub kernel",
    "liger": "Liger",
    "liger-new": "Liger",  # no case above has both
    "flash-attn": "flash-attn",
    "flashinfer": "FlashInfer",
    "quack": "quack",
}
COPY = "a plain copy"
COLORS = {"fused_rope": "tab:blue", COPY: "0.25"}


def headline(path: Path, title: str, results: list[Result]) -> None:
    """The README's chart: a bar for each contender, in those of PANELS that were timed."""
    clocks = {r.case: r.replay or r.wall for r in results}
    panels = {heading: clocks[case] for case, heading in PANELS.items() if case in clocks}
    if not panels:
        return
    figure = Figure(figsize=(3.9 * len(panels), 2.5), layout="constrained")
    for i, (heading, times) in enumerate(panels.items()):
        labels = LABELS | {fastest_copy(times) or "copy_": COPY}
        timed = sorted((t.microseconds, labels[n]) for n, t in times.items() if n in labels)
        lengths, names = zip(*reversed(timed), strict=True)
        axes = figure.add_subplot(1, len(panels), i + 1, xticks=[], xmargin=0.25)
        bars = axes.barh(names, lengths, color=[COLORS.get(name, "0.75") for name in names])
        axes.bar_label(bars, [f"{x:,.{0 if x >= 100 else 1}f}" for x in lengths], padding=3)
        axes.set_title(heading, loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Microseconds for 32 + 8 heads of 128 in bfloat16. {title}", fontsize=10)
    figure.savefig(path, dpi=110)


def against_tokens(path: Path, title: str, results: list[Result]) -> None:
    """Time as a multiple of a copy's, with a panel for each series of cases."""
    series: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda r: (r.case.mode, r.case.tokens)):
        if not (result.case.in_layer or result.case.in_stack):
            series.setdefault(str(result.case).rsplit(" ", 1)[0], []).append(result)
    if not series:
        return
    longest = max(map(len, series.values()))
    series = {name: found for name, found in series.items() if 2 * len(found) > longest}
    columns = min(len(series), 2)
    rows = -(-len(series) // columns)
    figure = Figure(figsize=(5.5 * columns, 3.4 * rows + 0.8), layout="constrained")
    names = list(dict.fromkeys(n for found in series.values() for r in found for n in r.wall))
    lines = {}
    for i, (label, found) in enumerate(series.items()):
        axes = figure.add_subplot(rows, columns, i + 1, xscale="log", yscale="log", title=label)
        clocks = {r.case.tokens: r.replay or r.wall for r in found}
        for color, name in enumerate(names):
            points = [
                (n, t[name].microseconds / t[fastest_copy(t) or "copy_"].microseconds)
                for n, t in clocks.items()
                if name in t
            ]
            if points:
                width = 3 if name == "fused_rope" else 1.2
                (lines[name],) = axes.plot(
                    *zip(*points, strict=True), ".-", color=f"C{color}", linewidth=width
                )
        axes.set(xlabel="tokens", ylabel="time / a copy's (lower is better)")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4 * columns)
    figure.savefig(path, dpi=80)


def draw(folder: Path, device: str, title: str, results: list[Result]) -> None:
    headline(folder / f"headline-{device}.png", title, results)
    against_tokens(folder / f"bench-{device}.png", title, results)
