"""Whether tensors share memory, exactly, whatever their strides.

An element's address is its tensor's start, plus index * stride for each axis. So two tensors meet
if one multiple of each of their strides can add up to the distance between them, which is found by
a search. Slices of one buffer have the same strides, and take only a few steps of it.

Symbolic sizes are taken as they are in the call being traced, and get no guard.
csrc/python/overlap.h is the same in C++.
"""

import math
from typing import NamedTuple

from torch import Tensor

from .torch_private import address, example_sizes, known

# The distances that an axis can add to an address are step * 0, and so on up to step * last.
Axis = tuple[int, int]  # step and last
Others = list[tuple[str, "Footprint"]]  # a call's other tensors, with their names

# Only strides with no common pattern need a longer search. They count as an overlap.
MOST_STEPS = 1 << 20


class Footprint(NamedTuple):
    """The bytes that a tensor covers."""

    tensor: Tensor
    memory: object  # None if Python cannot tell where the tensor is, or if it is empty
    start: int
    axes: list[Axis]

    @staticmethod
    def of(x: Tensor) -> "Footprint":
        memory, start = address(x) or (None, 0)
        rank, element = x.dim(), x.element_size()
        numbers = example_sizes((start, *x.shape, *x.stride()))
        if numbers is None or 0 in numbers[1 : rank + 1]:
            return Footprint(x, None, 0, [])
        pairs = zip(numbers[1 : rank + 1], numbers[rank + 1 :], strict=True)
        axes = [(stride * element, size - 1) for size, stride in pairs if stride and size > 1]
        return Footprint(x, memory, numbers[0], axes)

    def sharing(self, written: Others, read: Others) -> str | None:
        """In words, how this tensor shares memory with itself or with one of the others."""
        x = self.tensor
        axes = zip(x.stride(), x.shape, strict=True)
        if any(stride == 0 and size > 1 for stride, size in axes) and x.numel() > 0:
            return f"is expanded, with strides {list(x.stride())}"
        for i, (name, other) in enumerate((*written, *read)):
            if self._overlaps(other):
                repeats = i < len(written) and _start_together(x, other.tensor)
                return "repeats an earlier tensor" if repeats else f"overlaps {name}"
        if self._overlaps_itself():
            return f"overlaps itself, with shape {list(x.shape)} and strides {list(x.stride())}"
        return None

    def _overlaps(self, other: "Footprint") -> bool:
        if self.memory is None or self.memory != other.memory:
            return _start_together(self.tensor, other.tensor)
        # The other's indices are counted down from its last byte, so that every term is positive.
        spare = self.tensor.element_size() - 1, other.tensor.element_size() - 1
        high = other.start + _extent(other.axes) + spare[1] - self.start
        return _can_reach(self.axes + other.axes, high - sum(spare), high)

    def _overlaps_itself(self) -> bool:
        """As the windows from `unfold` can. An expanded axis is not counted."""
        inner: list[Axis] = []  # each index of these may go up or down
        extent = 0
        for step, last in sorted(self.axes):
            # Can the inner axes undo one or more steps along this one?
            rest = extent - step
            if rest >= 0 and _can_reach([*inner, (step, last - 1)], rest, rest):
                return True
            inner.append((step, 2 * last))
            extent += step * last
        return False


def _start_together(a: Tensor, b: Tensor) -> bool:
    """Whatever their symbolic sizes are."""
    if a is b:
        return a.numel() > 0
    first, second = address(a), address(b)
    if first is None or second is None or first[0] != second[0]:
        return False
    return known(first[1] == second[1]) and known(a.numel() > 0) and known(b.numel() > 0)


def same_view(a: Tensor, b: Tensor) -> bool:
    """For tensors of one shape but for the head size."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    alike = a.dtype == b.dtype and known(a.shape[-1] == b.shape[-1]) and _start_together(a, b)
    return a is b or (alike and all(known((n == 1) | (s == t)) for n, s, t in axes))


def _extent(axes: list[Axis]) -> int:
    return sum(step * last for step, last in axes)


def _can_reach(axes: list[Axis], low: int, high: int) -> bool:
    """Whether one distance from each axis can add up to something from `low` to `high`."""
    if high < 0 or low > _extent(axes):
        return False
    kept: list[Axis] = []
    for step, last in sorted(axis for axis in axes if axis[1]):
        if step <= high - low + 1:  # too small to step over the range, so it only widens it
            low -= step * last
        elif kept and step <= kept[-1][0] * (kept[-1][1] + 1) and step % kept[-1][0] == 0:
            inner_step, inner_last = kept.pop()  # this axis only makes that one longer
            kept.append((inner_step, inner_last + step // inner_step * last))
        else:
            kept.append((step, last))
    extents = [_extent(kept[:count]) for count in range(len(kept) + 1)]
    divisors = [math.gcd(*(step for step, _ in kept[:count])) for count in range(len(kept) + 1)]
    steps_left = MOST_STEPS

    def finds(count: int, low: int, high: int) -> bool:
        """With the first `count` axes. It tries each index of the largest that leaves a chance."""
        nonlocal steps_left
        if high < 0 or low > extents[count]:
            return False
        if count == 0 or (steps_left := steps_left - 1) < 0:
            return True
        if high - high % divisors[count] < low:
            return False
        step, last = kept[count - 1]
        first = max(low - extents[count - 1] + step - 1, 0) // step
        indices = range(first, min(last, high // step) + 1)
        return any(finds(count - 1, low - i * step, high - i * step) for i in indices)

    return finds(len(kept), low, high)
