"""Many threads, a forked worker, and many calls."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

from tests.support.layers import FUSED
from tools import ROOT

pytestmark = pytest.mark.slow


def test_calls_from_many_threads():
    """Large enough to release the GIL, and with more bases than a thread remembers."""
    x, weight = torch.randn(1, 96, 8, 128), torch.randn(128)

    def work(i):
        leaf = x.clone().requires_grad_()
        y = FUSED.rope(leaf, base=100.0 + i % 12, offset=i)
        z, _ = FUSED.norm_rope(y, None, weight, None, base=1e4, interleaved=bool(i % 2))
        return z.detach(), *torch.autograd.grad(z, leaf, x)

    wanted = [work(i) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        same = pool.map(lambda i: all(map(torch.equal, work(i % 24), wanted[i % 24])), range(240))
        assert all(same)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_forked_after_the_threads_have_started():
    x = torch.randn(1, 512, 8, 128)
    wanted = FUSED.rope(x, base=1e4).numpy()
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((FUSED.rope(x, base=1e4).numpy() != wanted).any()))
    )
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


ONE_POOL = """
import os, sys, torch
from fused_rope import fused_rope, reference

torch.set_num_threads(1)
x = torch.randn(1, 512, 32, 128)
wanted = reference.rope(x, base=1e4)
torch.set_num_threads(3)
threads = lambda: set(os.listdir("/proc/self/task"))
before, y, after = threads(), fused_rope(x, base=1e4), threads()
torch.testing.assert_close(y, wanted)
assert len(after - before) == int(sys.argv[1]) - 1 and threads() == after
"""


@parameterized.expand([(3,), (2,)])
def test_the_threads_that_a_call_starts_are_those_that_torch_then_uses(granted):
    """It asks for three, and must also do all of its work if OpenMP grants fewer."""
    command = [sys.executable, "-c", ONE_POOL, str(granted)]
    environment = os.environ | {"OMP_THREAD_LIMIT": str(granted), "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


SMALL_STACK = """
import threading, torch
from concurrent.futures import ThreadPoolExecutor
from fused_rope import fused_norm_rope, fused_rope, fused_rope_to_cache

def work(dtype):
    x = torch.arange(40 * 512.0).sin().view(1, 40, 4, 128).to(dtype).requires_grad_()
    ys = [fused_rope(x, base=1e4), fused_rope(x.mT.contiguous().mT, base=1e4)]
    ys += [fused_norm_rope(x, x, None, None, base=1e4, across_heads=a)[0] for a in (False, True)]
    caches, still = torch.zeros(2, 1, 40, 4, 128, dtype=dtype), [x.detach()] * 3
    fused_rope_to_cache(*still, *caches, torch.arange(40)[None], norm=True, base=1e4, offset=0)
    return *ys, *torch.autograd.grad(ys, x, ys), caches

threading.stack_size(64 * 1024)
for dtype in (torch.bfloat16, torch.float64):
    wanted = work(dtype)
    assert all(map(torch.equal, ThreadPoolExecutor().submit(work, dtype).result(), wanted))
"""


def test_a_thread_with_a_small_stack():
    subprocess.run([sys.executable, "-c", SMALL_STACK], cwd=ROOT, check=True)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def refused(function):
    try:
        function()
    except ValueError:
        return
    raise AssertionError("the call was accepted")


X, LEAF = torch.randn(1, 2, 2, 8), torch.randn(1, 2, 2, 8, requires_grad=True)
COS, SLOTS, WEIGHT = torch.randn(2, 4), torch.tensor([[0, 1]]), torch.ones(8)
CACHES = [torch.zeros(1, 2, 2, 8) for _ in range(2)]


@parameterized.expand(
    [
        ("direct", 100_000, lambda i: FUSED.rope(X, None, base=2.0 + i)),
        ("in_place", 100_000, lambda i: FUSED.rope(CACHES[0], cos=COS, sin=COS, inplace=True)),
        ("training", 100_000, lambda i: FUSED.rope(LEAF, X, cos=COS, sin=COS)),
        (
            "cache",
            100_000,
            lambda i: FUSED.rope_to_cache(X, X, X, *CACHES, SLOTS, base=9.0, offset=0),
        ),
        (
            "backward",
            10_000,
            lambda i: torch.autograd.grad(
                FUSED.norm_rope(LEAF, None, WEIGHT, None, base=9.0)[0], LEAF, X
            ),
        ),
        ("operator", 5_000, lambda i: FUSED.rope(torch._neg_view(LEAF), cos=COS, sin=COS)),
        ("error", 10_000, lambda i: refused(lambda: FUSED.rope(X, cos=COS, sin=WEIGHT))),
    ]
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_and_no_cycles_are_left(_, calls, call):
    def growth():
        resident = resident_bytes()
        for i in range(calls):
            call(i)
        return resident_bytes() - resident

    call(0)
    while gc.collect():  # finalisers may release more of what earlier tests have left
        pass
    gc.disable()
    try:
        for i in range(2500):  # Python's free lists fill up again after a collection
            call(i)
        references = [sys.getrefcount(t) for t in (X, LEAF, COS)]
        blocks = sys.getallocatedblocks()
        # The heap may grow once, by how earlier tests have left it. A leak grows it every time.
        assert any(growth() < 2**20 for _ in range(2))
        assert sys.getallocatedblocks() - blocks < 500
        assert [sys.getrefcount(t) for t in (X, LEAF, COS)] == references
        assert gc.collect() == 0
    finally:
        gc.enable()
