"""What nvcc makes of the kernels. This needs the compiler but no GPU."""

import itertools

import pytest
from parameterized import parameterized

from tests.support import machine_code

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("machine_code")]
each_architecture = parameterized.expand([(name,) for name in machine_code.ARCHITECTURES])

# The most registers, and the most instructions in the listing, rare paths included. 64 registers
# let a multiprocessor hold 1024 threads, 80 hold 768, 96 hold 640, 128 hold 512 and 168 hold 384.
BUDGETS = {
    ("rope", "pair tables"): (64, 800),
    ("rope", "channel tables"): (80, 700),
    ("rope", "computed"): (80, 1400),
    ("rope", "general"): (128, 2050),
    ("fused", "pair tables"): (96, 2800),
    ("fused", "channel tables"): (128, 3300),
    ("fused", "computed"): (96, 3450),
    ("fused", "general"): (128, 3900),
    ("backward", "pair tables"): (128, 1200),
    ("backward", "channel tables"): (128, 1150),
    ("backward", "computed"): (128, 1850),
    ("backward", "general"): (255, 2450),
    ("across", "any"): (80, 2700),
    ("across", "general"): (192, 3050),
    ("across_backward", "any"): (168, 3100),
    ("across_backward", "general"): (255, 2750),
    ("weight_grads", "general"): (64, 250),
}
# sm_80 rounds to float8 in software.
SM_80_BUDGETS = BUDGETS | {
    ("fused", "pair tables"): (96, 4350),
    ("fused", "channel tables"): (128, 5200),
    ("fused", "computed"): (128, 5000),
    ("fused", "general"): (128, 4100),
}
CACHING = ("fused", "across")


def aligned(architecture):
    """Those with the widest vectors: 16 bytes, or across heads 4 elements, which float64 lacks."""

    def is_widest(k):
        return k.access_bytes == (8 if "across" in k.name and "16" in k.dtype else 16)

    kernels = [*filter(is_widest, machine_code.kernels(architecture))]
    assert len({(kernel.name, kernel.dtype) for kernel in kernels}) == 3 * 4 + 2 * 3
    return kernels


def is_wide(opcode, kernel):
    return ".128" in opcode or (kernel.access_bytes == 8 and ".64" in opcode)


def narrow_stores(kernel):
    """Two for each copy of the code that stores float8, or one for a row of the weights' sums."""
    if kernel.name == "fused" and kernel.fetch != "general":
        return 10 if kernel.fetch == "channel tables" else 8
    return {"fused": 4, "across": 4, "backward": 1}.get(kernel.name, 0)


@each_architecture
def test_aligned_kernels_store_whole_vectors(architecture):
    for kernel in aligned(architecture):
        stores = [opcode for opcode in kernel.opcodes if opcode.startswith(("STG", "ST."))]
        wide = [opcode for opcode in stores if is_wide(opcode, kernel)]
        assert len(wide) >= 2 and len(stores) - len(wide) == narrow_stores(kernel), kernel


@each_architecture
def test_four_vectors_are_on_their_way_before_any_is_used(architecture):
    """Those of two heads, or in the backward pass of one head and its gradient."""
    arithmetic = ("STG", "FMUL", "FFMA", "DMUL", "DFMA")
    for kernel in aligned(architecture):
        # The other kernels work on their weights or angles first. Across heads the listing has
        # the copying of a skipped token before the barrier too, and a thread holds four heads.
        ends, least = {
            "rope": (arithmetic, 4),
            "fused": (arithmetic, 4),
            "across": ("BAR", 2 + 8),
        }.get(kernel.name, ("STG", 4))
        start = itertools.takewhile(lambda o, ends=ends: not o.startswith(ends), kernel.opcodes)
        assert sum(o.startswith("LDG") and is_wide(o, kernel) for o in start) >= least, kernel


@each_architecture
def test_no_kernel_uses_the_stack_or_exceeds_its_budget(architecture):
    kernels = machine_code.kernels(architecture)
    budgets = SM_80_BUDGETS if architecture == "sm_80" else BUDGETS
    assert {(kernel.name, kernel.fetch) for kernel in kernels} == set(budgets)
    for kernel in kernels:
        registers, instructions = budgets[kernel.name, kernel.fetch]
        assert kernel.stack_bytes == 0, kernel
        assert not any(opcode.startswith(("LDL", "STL")) for opcode in kernel.opcodes), kernel
        assert kernel.registers <= registers, kernel
        assert len(kernel.opcodes) <= instructions, kernel


@each_architecture
def test_only_float64_tensors_take_float64_arithmetic(architecture):
    for kernel in machine_code.kernels(architecture):
        found = any(opcode.startswith(("DADD", "DMUL", "DFMA")) for opcode in kernel.opcodes)
        assert found == (kernel.dtype == "float64"), kernel


@each_architecture
def test_float8_is_converted_by_the_hardware_where_it_can_be(architecture):
    for kernel in machine_code.kernels(architecture):
        found = {name for name in ("E4M3", "E5M2") if any(name in o for o in kernel.opcodes)}
        assert len(found) == (2 if kernel.name in CACHING and architecture != "sm_80" else 0), (
            kernel
        )


@parameterized.expand([("sm_90",), ("sm_100",)])
def test_a_kernel_waits_for_the_one_ahead_before_it_touches_memory(architecture):
    """With programmatic dependent launch, it starts before that one has ended."""
    for kernel in machine_code.kernels(architecture):
        before = kernel.opcodes[: kernel.opcodes.index("ACQBULK")]
        assert not any(opcode.startswith(("LDG", "STG", "LD.", "ST.")) for opcode in before), kernel
        # ptxas may move a load past the wait if it takes the memory to be read-only.
        assert not any("CONSTANT" in opcode for opcode in kernel.opcodes), kernel
