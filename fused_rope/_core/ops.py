"""Declares the operators, and converts between their arguments and a Call.

They are for whatever records or transforms operators. registrations.py says what each one does.
"""

import ast
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import handover, native, options
from .options import UNIONS, Cache, Call, Frozen, Norm, Options, Tensors, in_places_of, present

library = torch.library.Library("fused_rope", "DEF")
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


class Operator:
    """One whose arguments are the fields of a Call's records, which are matched to them by name.

    `kinds` describe the records that it has. A kind is a NamedTuple, or the names of the tensors in
    a plain tuple, or the name of the one argument that takes a plain tuple's tensors as a list.
    Every operator has Options, and its `xs` are q and k unless it says otherwise.
    """

    def __init__(self, name: str, inputs: str, result: str, **kinds: Any) -> None:
        self.name, self.result = name, result
        self._kinds = [*map({"xs": ("q", "k"), "o": Options, **kinds}.get, Call._fields)]
        self.groups: list[Any] = [getattr(kind, "_fields", kind) for kind in self._kinds]
        fields = [f for g in self.groups if g for f in ([g] if isinstance(g, str) else g)]
        unions = [field for field in fields if field in UNIONS]
        # `arguments` collects values in this order, and then picks the schema's out of them.
        at = {name: i for i, name in enumerate(fields + [p for f in unions for p in UNIONS[f]])}
        added = [p for p in options.ADDED_PARAMETERS if _name(p) in at]
        self.parameters = [*f"{inputs}, {options.PARAMETERS}".split(", "), *added]
        self.names = tuple(map(_name, self.parameters))
        self.written = tuple(i for i, p in enumerate(self.parameters) if "!" in p)
        self.read = tuple(i for i, p in enumerate(self.parameters) if "!" not in p)
        self._defaults = {_name(p): ast.literal_eval(p.partition("=")[2]) for p in added}
        self._unions = [(fields.index(f), self._defaults.get(UNIONS[f][0], 0)) for f in unions]
        self._order = [at[name] for name in self.names]
        self.unpack = self.unpacker(self.names)
        library.define(f"{name}({', '.join(self.parameters)}) -> {result}", tags=TAGS)
        self.overloads = getattr(getattr(torch.ops, library.ns), name)

    def __call__(self, call: Call) -> Tensors:
        arguments = self.arguments(call)
        if self.written:
            handover.announce_write(present(flattened(arguments, self.written)), by_operator=True)
        result = self.overloads.default(*arguments)
        return (result,) if self.result == "Tensor" else tuple(result or ())

    def arguments(self, call: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for group, record in zip(self.groups, call, strict=True):
            if group is not None:
                values += [present(record)] if isinstance(group, str) else [*record]
        for i, neutral in self._unions:
            is_number = not (values[i] is None or isinstance(values[i], Tensor))
            values += [values[i], None] if is_number else [neutral, values[i]]
        return [values[i] for i in self._order]

    def unpacker(self, names: tuple[str, ...]) -> Callable[..., list[Any]]:
        """A quick function from `args` in this order, and `kwargs`, to a Call's plain tuples."""

        def places(field: str) -> tuple[int, int]:
            number, tensor = UNIONS.get(field, (field, field))
            return names.index(tensor), names.index(number)

        records = [
            names.index(group) if isinstance(group, str) else group and [*map(places, group)]
            for group in self.groups
        ]
        return native.kernels.unpacker(names, tuple(map(self._defaults.get, names)), records)

    def as_call(self, records: list[Any]) -> Call:
        pairs = zip(self._kinds, records, strict=True)
        return Call(*[tuple.__new__(k, r) if isinstance(k, type) else r for k, r in pairs])

    def as_result(self, ys: Tensors) -> Any:
        if self.result == "Tensor[]":
            return present(ys)
        return ys[0] if self.result == "Tensor" else None

    def bound(self, function: Callable[[Call], Tensors], unpack: Any = None) -> Callable[..., Any]:
        """From a function of a Call to one of the arguments, with a result as declared."""
        unpack = unpack or self.unpack
        return lambda *a, **k: self.as_result(function(self.as_call(unpack(a, k))))


def _name(parameter: str) -> str:
    return parameter.partition("=")[0].split()[1]


def flattened(arguments: list[Any], indices: Iterable[int]) -> list[Any]:
    """The arguments at these indices, with a list's items in the place of the list."""
    values = [arguments[i] for i in indices]
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


_NORM = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, bool? norm, float eps, "
    "float weight_offset"
)
_STEP = (
    "Tensor v, Tensor{} k_cache, Tensor{} v_cache, Tensor slots, Tensor? k_scale, Tensor? v_scale, "
    + _NORM
)
_WRITING_STEP, _READING_STEP = _STEP.format("(a!)", "(b!)"), _STEP.format("", "")

# A list of results leaves out those for whichever of k and the weights are None or frozen.
ROPE = Operator("rope", "Tensor[] xs", "Tensor[]", xs="xs")
ROPE_IN_PLACE = Operator("rope_", "Tensor(a!)[] xs", "()", xs="xs", out="xs")
ROPE_INTO = Operator("rope_into", "Tensor(a!)[] out, Tensor[] xs", "()", xs="xs", out="out")
NORM_ROPE = Operator("norm_rope", _NORM, "Tensor[]", norm=Norm)
NORM_ROPE_INTO = Operator(
    "norm_rope_into", f"Tensor(a!) q_out, Tensor(b!)? k_out, {_NORM}", "()",
    norm=Norm, out=("q_out", "k_out"),
)  # fmt: skip
NORM_ROPE_BACKWARD = Operator(
    "norm_rope_backward", f"Tensor q_grad, Tensor? k_grad, {_NORM}", "Tensor[]",
    norm=Norm, grads=("q_grad", "k_grad"), frozen=Frozen,
)  # fmt: skip
ROPE_TO_CACHE = Operator("rope_to_cache", _WRITING_STEP, "Tensor", norm=Norm, cache=Cache)
ROPE_TO_CACHE_INTO = Operator(
    "rope_to_cache_into", f"Tensor(c!) out, {_WRITING_STEP}", "()",
    norm=Norm, cache=Cache, out=("out",),
)  # fmt: skip
# The same step with no write. It returns q and the rows to store, and reads no cache.
ROPE_FOR_CACHE = Operator("rope_for_cache", _READING_STEP, "Tensor[]", norm=Norm, cache=Cache)
WRITERS = (ROPE_IN_PLACE, ROPE_INTO, NORM_ROPE_INTO, ROPE_TO_CACHE, ROPE_TO_CACHE_INTO)
# The cache step's backward pass, which only raises. See autograd.NoGradient.
library.define("refuse_gradient(Tensor[] grads) -> Tensor")


def new_results(call: Call) -> Tensors:
    """By the operator that does not write to `out`. A tensor that is None has None for a result."""
    if call.norm is None:
        return in_places_of(call.xs, ROPE(call))
    if call.grads is not None:
        return in_places_of((*call.xs, *call.trained_weights()), NORM_ROPE_BACKWARD(call))
    if call.cache is None:
        return in_places_of(call.xs, NORM_ROPE(call))
    return ROPE_TO_CACHE(call._replace(cache=call.cache.for_copy_to(call.out)))


def rope(xs: Tensors, o: Options) -> Tensors:
    return new_results(Call(xs, o))
