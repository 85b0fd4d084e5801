"""What nvcc makes of the kernels. This needs the compiler but no GPU."""

import pytest
from parameterized import parameterized

from tests import machine_code

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("machine_code")]
each_architecture = parameterized.expand([(name,) for name in machine_code.ARCHITECTURES])

# 128 registers leave room for 512 threads on a multiprocessor, each with 128 bytes in flight. The
# norm's backward pass has twice the bytes in flight, and so can do with half the threads.
REGISTERS = {"rope_kernel": 128, "fused_kernel": 128, "backward_kernel": 255}


def aligned(architecture, name):
    kernels = [
        k for k in machine_code.kernels(architecture) if (k.name, k.access_bytes) == (name, 16)
    ]
    assert {kernel.dtype for kernel in kernels} == {"float16", "bfloat16", "float32", "float64"}
    return kernels


def accesses(kernel):
    return [opcode for opcode in kernel.opcodes if opcode.startswith(("LDG", "STG", "LD.", "ST."))]


@each_architecture
def test_aligned_kernels_store_16_bytes_at_a_time(architecture):
    for name in REGISTERS:
        for kernel in aligned(architecture, name):
            stores = [opcode for opcode in accesses(kernel) if opcode.startswith("ST")]
            wide = [opcode for opcode in stores if opcode.startswith("STG.E.128")]
            float8_stores = 2 if name == "fused_kernel" else 0
            assert len(wide) >= 2 and len(stores) - len(wide) == float8_stores, kernel


@each_architecture
def test_four_heads_are_loaded_in_a_row_before_the_first_store(architecture):
    for name in REGISTERS:
        for kernel in aligned(architecture, name):
            letters = "".join(
                "S" if opcode.startswith("ST") else "W" if opcode.startswith("LDG.E.128") else "n"
                for opcode in accesses(kernel)
            )
            loads = "W" * (16 if name == "backward_kernel" else 8)
            # The weights come first in the backward pass, where they serve many tokens.
            first = letters.split("S")[0] if name == "backward_kernel" else letters[:8]
            assert loads in first, (kernel, letters)


@each_architecture
def test_no_kernel_uses_the_stack_or_exceeds_its_registers(architecture):
    kernels = machine_code.kernels(architecture)
    assert {kernel.name for kernel in kernels} == set(REGISTERS)
    for kernel in kernels:
        assert kernel.stack_bytes == 0, kernel
        assert not any(opcode.startswith(("LDL", "STL")) for opcode in kernel.opcodes), kernel
        assert kernel.registers <= REGISTERS[kernel.name], kernel
