"""Runs one case: checks each contender's output, then times those that are right."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from bench import timing
from bench.cases import VARIANTS, Case, Problem
from bench.rivals import Entry, Rival, ours


@dataclass
class Result:
    case: Case
    bytes_moved: int
    copy_bytes: int
    wall: dict[str, timing.Timing] = field(default_factory=dict)
    replay: dict[str, timing.Timing] = field(default_factory=dict)  # only on a GPU
    peak_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def bind(entry: Entry, mode: str, xs: Sequence[Tensor], grads: Sequence[Tensor]) -> timing.Call:
    xs = [entry.into(x) for x in xs]
    if mode in ("forward", "inplace"):
        return partial(entry.step, *xs)
    grads = [entry.into(g) for g in grads]
    leaves = [x.detach().requires_grad_() for x in xs]
    if mode == "train":
        return lambda: torch.autograd.grad(entry.step(*leaves), leaves, grads)
    return partial(torch.autograd.grad, entry.step(*leaves), leaves, grads, retain_graph=True)


def check(
    entry: Entry, p: Problem, xs: list[Tensor], grads: list[Tensor], wanted: Sequence[Tensor]
) -> None:
    """Loose enough for rivals that round every step, or that take angles in float32."""
    results = bind(entry, p.case.mode, [x.clone() for x in xs], [g.clone() for g in grads])()
    assert isinstance(results, Sequence)
    for result, exact in zip(results, wanted, strict=True):
        error = float((entry.back(result) - exact).abs_().max())
        if not error <= max(4 * torch.finfo(p.dtype).eps, 0.01) * float(exact.abs().max()):
            raise ValueError(f"its output is off by {error:.3g}")


def yardsticks(p: Problem, xs: list[Tensor]) -> dict[str, Entry]:
    """What is timed beside the contenders, to compare them with."""
    targets = [torch.empty_like(x) for x in xs]
    entries = {
        "copy_": Entry(lambda q, k: (targets[0].copy_(q), targets[1].copy_(k))),
        "clone": Entry(lambda q, k: (q.clone(), k.clone())),
    }
    if p.device == "cuda":
        element = torch.zeros(1, device=p.device)
        entries["one element"] = Entry(lambda q, k: [element.add_(1)])
    return entries


def measure(case: Case, device: str, rivals: dict[str, Rival], rounds: int) -> Result:
    p = Problem(case, device)
    xs = p.inputs()
    result = Result(case, p.bytes_moved(), 2 * sum(x.nbytes for x in xs))
    cache_bytes = torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else 0
    # On a GPU no call finds its buffers in the L2 cache.
    copies = min(max(8 * cache_bytes // result.copy_bytes, 3), 64) if device == "cuda" else 1
    differentiates = case.mode in ("backward", "train")
    buffers = [(p.inputs(), p.inputs() if differentiates else []) for _ in range(copies)]

    grads = p.inputs() if differentiates else []  # like xs, only for the checks
    wanted = bind(Entry(p.reference), case.mode, xs, grads)()
    assert isinstance(wanted, Sequence)
    calls = {}
    for name, rival in rivals.items():
        try:
            if entry := rival.enter(p):
                check(entry, p, xs, grads, wanted)
                calls[name] = [bind(entry, case.mode, *buffer) for buffer in buffers]
                calls[name][0]()
                if name != "onnxruntime":  # it has an allocator of its own
                    result.peak_bytes[name] = timing.peak_bytes(calls[name][0], device)
        except Exception as error:  # a rival's failure is a result, and ours is a fault
            if name == "fused_rope":
                raise
            calls.pop(name, None)
            result.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    del wanted
    for name, entry in yardsticks(p, xs).items():
        calls[name] = [bind(entry, "forward", *buffer) for buffer in buffers]
    plain_mode = "inplace" if case.mode == "inplace" else "forward"
    if case.mode != "train" and (
        case.shape in VARIANTS or (case.shape, case.mode) == ("llama", "backward")
    ):
        plain = Problem(replace(case, shape="llama", mode=plain_mode), device)
        calls["plain case"] = [bind(ours(plain), plain_mode, plain.inputs(), []) for _ in buffers]

    result.wall = timing.in_turns(
        {n: timing.wall_clock(c, device) for n, c in calls.items()}, rounds
    )
    if device == "cuda":
        evict = torch.empty(2 * cache_bytes, dtype=torch.uint8, device=device).zero_().max
        samplers = {}
        for name, rotation in calls.items():
            try:
                samplers[name] = timing.graph_replay(rotation, evict)
            except RuntimeError as error:
                if name == "fused_rope":
                    raise
                result.failures[name] = f"under graph capture: {error}".splitlines()[0]
        result.replay = timing.in_turns(samplers, rounds)
    return result
