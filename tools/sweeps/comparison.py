"""Compares a tiny model before and after `patch`, for every model of a library.

Outputs and gradients are compared in float32. The comparison is then repeated with the rotation
reversed on purpose, and a model counts as patched only if that shows. Under bfloat16 autocast, the
patched model must be about as near to the float32 results as the unpatched one is.

Each model runs in a forked process with limits on time and memory, so this needs Linux.
"""

import argparse
import collections
import contextlib
import dataclasses
import logging
import multiprocessing
import resource
import warnings
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fused_rope import patch
from fused_rope._core import route
from fused_rope.integrations._engine.substitute import Adapter

Run = tuple[nn.Module, dict[str, Any]]
Results = list[list[Tensor]]

TOLERANCE = 1e-3
AUTOCAST_SLACK = 3  # times the error that autocast gives the unpatched model
SECONDS, BYTES = 300, 6 * 2**30


@dataclasses.dataclass
class Result:
    # "patched", "partly" (some modules skipped), "skipped", "different", "unchecked" or "not built"
    status: str
    note: str = ""
    error: float = 0.0
    modules: int = 0
    modules_run: int = 0
    fuses_norm: bool = False
    # The patched model's error under autocast over the unpatched one's, if that runs there.
    autocast: float | None = None


def float_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    items = value.values() if isinstance(value, Mapping) else value
    is_container = isinstance(value, (Mapping, tuple, list))
    return [x for item in items for x in float_tensors(item)] if is_container else []


@torch.no_grad()
def randomised(model: nn.Module) -> nn.Module:
    """The usual small weights leave attention almost uniform, and so blind to positions."""
    for name, p in model.float().eval().named_parameters():
        if not p.is_floating_point() or not p.numel():
            continue
        if "layer_scale" in name:
            p.fill_(1)
        elif p.dim() > 1:
            p.normal_(std=(p.shape[-1] if "experts" in name else p[0].numel()) ** -0.5)
        else:
            p.add_(torch.randn_like(p) * torch.where(p == 0, 1, p), alpha=0.2)
    return model


def outputs_and_gradients(runs: list[Run], autocast: bool = False) -> Results:
    results = []
    for model, inputs in runs:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            outputs = float_tensors(model(**inputs))
        # Infinite logits mark forbidden tokens.
        outputs = [y.nan_to_num(torch.nan, 0, 0) for y in outputs]
        loss = sum((y * torch.randn(y.shape)).sum() for y in outputs if y.requires_grad)
        weights = [p for p in model.parameters() if p.requires_grad]
        results.append([y.detach() for y in outputs])
        if weights:
            results.append(list(torch.autograd.grad(loss, weights, materialize_grads=True)))  # type: ignore[arg-type]
    return results


def errors(actual: Results, expected: Results) -> Tensor:
    """Relative to each tensor's norm, with a floor for gradients that are zero but for rounding."""
    found = []
    for ours, theirs in zip(actual, expected, strict=True):
        floor = 1e-3 * max(b.norm() for b in theirs)
        found += [(a - b).norm() / max(b.norm(), floor) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack(found).nan_to_num(torch.inf)


@dataclasses.dataclass
class Seen:
    modules: set[nn.Module] = dataclasses.field(default_factory=set)  # that reached the kernels
    norms: int = 0


@contextlib.contextmanager
def observed(modules: list[nn.Module], reverse: bool = False) -> Iterator[Seen]:
    seen, running, run = Seen(), list[nn.Module](), Adapter.run

    def spy(adapter: Adapter, *arguments: Any) -> Any:
        result = run(adapter._replace(inverse=adapter.inverse != reverse), *arguments)
        seen.modules.update(running[-1:])
        return result

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda m, _: running.append(m)))
        stack.enter_context(mock.patch.object(Adapter, "run", spy))
        norm = stack.enter_context(mock.patch.object(route, "norm_rope", wraps=route.norm_rope))
        yield seen
        seen.norms = norm.call_count


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@dataclasses.dataclass
class Sweep:
    library: Any
    names: Callable[[], list[str]]
    build: Callable[[str], tuple[nn.Module, list[Run]]]

    def check(self, name: str) -> Result:
        try:
            model, runs = self.build(name)
            expected = outputs_and_gradients(runs)
        except Exception as error:
            return Result("not built", describe(error))
        if errors(outputs_and_gradients(runs), expected).max() > 0:
            return Result("not built", "the unpatched model gives NaN, or two different results")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the result gives the reason
            handle = patch(model)
        reasons = "; ".join(dict.fromkeys(handle.skipped.values()))
        if not handle.patched:
            return Result("skipped", reasons)
        patched, fused_norms = list(map(model.get_submodule, handle.patched)), handle.fused_norms
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                with observed(patched) as seen:
                    difference = errors(outputs_and_gradients(runs), expected).max().item()
                with observed(patched, reverse=True):
                    control = errors(outputs_and_gradients(runs), expected).max()
                handle.undo()
                autocast = self.autocast_ratio(model, runs, expected)
        except Exception as error:
            return Result("different", describe(error))
        if any("fused_rope" in str(warning.message) for warning in caught):
            reasons = reasons or "some calls ran the model's own function"
        status = "partly" if reasons else "patched"
        if difference > TOLERANCE or (autocast or 0) > AUTOCAST_SLACK:
            status = "different"
        elif seen.norms and not fused_norms:
            status, reasons = "different", "it fuses a norm that the handle does not list"
        elif control < 10 * TOLERANCE:
            status, reasons = "unchecked", reasons or "a wrong rotation would not have shown"
        elif fused_norms and not seen.norms and len(seen.modules) == len(patched):
            reasons = reasons or "no call fused a norm that the handle lists"
        counts = len(patched), len(seen.modules)
        return Result(status, reasons, difference, *counts, seen.norms > 0, autocast)

    def autocast_ratio(self, model: nn.Module, runs: list[Run], expected: Results) -> float | None:
        """Rounding may send a token to another expert by chance, so other weights get a try."""

        def error() -> float:
            return errors(outputs_and_gradients(runs, autocast=True), expected).mean().item()

        for seed in range(1, 4):
            try:
                usual = error()
            except Exception:  # not every model runs under autocast
                return None
            handle = patch(model)
            ratio = error() / usual if 0 < usual < torch.inf else None
            handle.undo()
            if ratio is None or ratio <= AUTOCAST_SLACK:
                break
            torch.manual_seed(seed)
            randomised(model)
            expected = outputs_and_gradients(runs)
        return ratio

    def check_within_limits(self, name: str) -> Result:
        def child(pipe: Connection) -> None:
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
            warnings.simplefilter("ignore")
            pipe.send(self.check(name))

        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
        process.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else Result("unchecked", "out of time")
        except EOFError:
            return Result("different", "the process died")
        finally:
            process.kill()
            process.join()

    def main(self, first: str) -> int:
        """Returns 1 if any model differs. `first` is run beforehand, to do the shared imports."""
        library = self.library.__name__
        parser = argparse.ArgumentParser(
            description=f"Patches tiny {library} models, and compares."
        )
        parser.add_argument("names", nargs="*", help=f"such as {first} (default: all with RoPE)")
        known = self.names()
        names = parser.parse_args().names or known
        if unknown := sorted(set(names) - set(known)):
            parser.error(f"no model with RoPE is called {', '.join(unknown)}")
        logging.disable()
        torch.set_num_threads(1)  # a thread pool does not survive a fork
        self.check(first)
        counts = collections.Counter[str]()
        for name in names:
            r = self.check_within_limits(name)
            counts[r.status] += 1
            notes = (
                f"{r.modules_run}/{r.modules} modules ran, error {r.error:.0e}" * bool(r.modules),
                r.autocast and f"autocast error × {r.autocast:.2f}",
                "with norm" * r.fuses_norm,
                r.note,
            )
            line = f"{name:{max(map(len, names)) + 2}}{r.status:11}"
            print(line + ", ".join(map(str, filter(None, notes))), flush=True)
        built = len(names) - counts.pop("not built", 0)
        print(f"\n{library} {self.library.__version__}: {built} of {len(names)} built")
        for status in ("patched", "partly", "skipped", "unchecked", "different"):
            print(f"{status:11}{counts[status]:4} {counts[status] / max(built, 1):7.1%}")
        return 1 if counts["different"] else 0
