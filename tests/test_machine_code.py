"""What nvcc makes of the kernels. This needs the compiler but no GPU."""

import pytest
from parameterized import parameterized

from tests import machine_code

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("machine_code")]
each_architecture = parameterized.expand([(name,) for name in machine_code.ARCHITECTURES])

# 128 registers leave room for 512 threads on a multiprocessor, each with 128 bytes in flight.
REGISTER_BUDGET = 128


def aligned(architecture, name):
    kernels = [
        k for k in machine_code.kernels(architecture) if (k.name, k.access_bytes) == (name, 16)
    ]
    assert {kernel.dtype for kernel in kernels} == {"float16", "bfloat16", "float32", "float64"}
    return kernels


def accesses(kernel):
    return [opcode for opcode in kernel.opcodes if opcode.startswith(("LDG", "STG", "LD.", "ST."))]


def is_wide(opcode):
    return opcode.startswith(("LDG.E.128", "STG.E.128"))


@each_architecture
def test_aligned_kernels_store_only_16_bytes_at_a_time(architecture):
    for kernel in aligned(architecture, "rope_kernel"):
        stores = [opcode for opcode in accesses(kernel) if opcode.startswith("ST")]
        assert len(stores) >= 8 and all(map(is_wide, stores)), kernel


@each_architecture
def test_four_heads_are_loaded_before_anything_else(architecture):
    for kernel in aligned(architecture, "rope_kernel"):
        first = accesses(kernel)[:8]
        assert all(opcode.startswith("LDG.E.128") for opcode in first), (kernel, first)


@each_architecture
def test_no_kernel_uses_the_stack_or_exceeds_the_register_budget(architecture):
    kernels = machine_code.kernels(architecture)
    assert len(kernels) >= 13
    for kernel in kernels:
        assert kernel.stack_bytes == 0, kernel
        assert not any(opcode.startswith(("LDL", "STL")) for opcode in kernel.opcodes), kernel
        assert kernel.registers <= REGISTER_BUDGET, kernel
