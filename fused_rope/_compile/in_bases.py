"""The form in which compiled code calls an operator that writes: its `in_bases` overload.

It is given the base of each tensor to be written, and makes the views itself as it runs. torch
then sees writes to whole tensors only. For each view in turn, `places` holds the index of its base
and its rank, and then its start, shape and strides. A rank of 0 stands for all of the base, an
index of -1 for None, and an empty list for all of each base in turn.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core import kernels
from .._core.ops import TAGS, Operator, library
from .._core.options import Call
from .._core.registrations import register, run_fake
from . import shortcut
from .views import Place


def write(operator: Operator, call: Call, places: Sequence[Place | None]) -> Any:
    """`places` stand for the tensors that the operator writes."""
    bases = {id(place.base): place.base for place in places if place}
    numbers: list[int] = []
    for place in places:
        numbers.append(list(bases).index(id(place.base)) if place else -1)
        if place and not place.is_whole():
            numbers += [len(place.shape), place.start, *place.shape, *place.strides]
        else:
            numbers.append(0)
    if len(numbers) == 2 * len(bases):
        numbers = []
    arguments = operator.arguments(call)
    others = [arguments[i] for i in operator.read]
    return operator.overloads.in_bases([*bases.values()], numbers, *others)


def _views(bases: Sequence[Any], places: Sequence[int]) -> list[Tensor | None]:
    views, bases = [], [*bases, None]
    while places:
        view, rank, places = bases[places[0]], places[1], places[2:]
        if rank:
            # The base's own offset is read only now, since it may differ from call to call.
            start, end = view.storage_offset() + places[0], 2 * rank + 1
            view = view.as_strided(places[1 : rank + 1], places[rank + 1 : end], start)
            places = places[end:]
        views.append(view)
    return views


def define(operator: Operator) -> None:
    others = [operator.parameters[i] for i in operator.read]
    parameters = ", ".join(["Tensor(a!)[] bases", "SymInt[] places", *others])
    name = f"{operator.name}.in_bases"
    library.define(f"{name}({parameters}) -> {operator.result}", tags=TAGS)
    names = tuple(operator.names[i] for i in (*operator.written, *operator.read))
    unpack, writes_a_list = operator.unpacker(names), names[0] in operator.groups

    def records(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) < 2:  # torch's functionalization passes every argument by name
            kwargs = dict(kwargs)
            args += tuple(map(kwargs.pop, ("bases", "places")[len(args) :]))
        views = _views(*args[:2]) if args[1] else args[0]
        return unpack(((views,) if writes_a_list else tuple(views)) + args[2:], kwargs)

    shortcut.install(operator.overloads.in_bases, operator, records)
    register(name, operator.bound(kernels.run, records), operator.bound(run_fake, records))
