"""What each of the two processes of test_distributed.py does."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from fused_rope import RotaryEmbedding, fused_rotary_position_embedding, reference
from tests.support import LAYOUTS, shape_in, tables
from tests.support.layers import FUSED, Attention, stacks


def shard(x, mesh, placement):
    return distribute_tensor(x.detach(), mesh, [placement], src_data_rank=None)


def compare(mesh, xs, placements, **keywords):
    """Results and gradients are those of the whole tensors, and nothing is communicated."""
    parts = [shard(x, mesh, p).requires_grad_() for x, p in zip(xs, placements, strict=True)]
    with CommDebugMode() as communication:
        ys = FUSED.rope(*parts, **keywords)
        dxs = torch.autograd.grad(ys, parts, [x.detach() for x in parts])
    assert communication.get_total_counts() == 0
    assert [y.placements for y in ys] == [x.placements for x in parts]
    whole = {n: v.full_tensor() if isinstance(v, DTensor) else v for n, v in keywords.items()}
    leaves = [x.detach().requires_grad_() for x in xs]
    wanted = reference.rope(*leaves, **whole)
    assert_close([y.full_tensor() for y in ys], wanted)
    assert_close([dx.full_tensor() for dx in dxs], torch.autograd.grad(wanted, leaves, xs))
    with torch.no_grad():
        assert FUSED.rope(*parts, **keywords, inplace=True)[0] is parts[0]
    assert_close([x.full_tensor() for x in parts], wanted)


def sources(mesh, layout, batch, tokens):
    packed = layout == "thd"
    positions = torch.randint(9, (tokens,) if packed else (batch, tokens))
    yield {"base": 100.0, "offset": 3}
    yield {"offset": torch.randint(9, (1 if packed else batch,)), **tables(20, 4)}
    yield {"positions": shard(positions, mesh, Replicate()), "inv_freq": torch.rand(4)}
    yield {"positions": positions, **tables(20, 8)}
    yield tables(*shape_in(layout, batch, tokens, 3, 4))
    if packed:
        bounds = torch.tensor([0, 1, 1, 4]).clamp(max=tokens)
        yield {"base": 100.0, "cu_seqlens": bounds, "offset": torch.tensor([5, 6, 7])}
    else:
        yield tables(1, tokens, 8)


def sharded_tensors(mesh):
    """Sizes of 3 and 5 shard unevenly, and 1 leaves a rank with nothing."""
    for layout, (batch, tokens) in itertools.product(LAYOUTS, [(3, 5), (1, 1)]):
        xs = [torch.randn(shape_in(layout, batch, tokens, 3, 8)) for _ in range(2)]
        for placement in [Replicate(), *map(Shard, range(len(layout) - 1))]:
            for source in sources(mesh, layout, batch, tokens):
                compare(mesh, xs, [placement] * 2, layout=layout, **source)
    q, k = torch.randn(2, 6, 4, 8), torch.randn(2, 6, 1, 8)
    compare(mesh, [q, k], [Shard(2), Replicate()], base=100.0)
    positions = shard(torch.randint(99, (2, 6)), mesh, Shard(1))
    compare(mesh, [q, k], [Shard(1)] * 2, base=100.0, positions=positions)


def other_entry_points(mesh):
    q, source = torch.randn(2, 5, 4, 8), tables(1, 5, 1, 8)
    compiled = torch.compile(  # on a DTensor that is made inside the graph, as a projection's is
        lambda x: FUSED.rope(x * 2, base=100.0), backend="aot_eager", fullgraph=True
    )
    functions = [
        compiled,
        RotaryEmbedding(8),
        lambda x: fused_rotary_position_embedding(x, **source)[0],
    ]
    for function, placement in itertools.product(functions, [Shard(1), Shard(2)]):
        assert_close(function(shard(q, mesh, placement)).full_tensor(), function(q))


def shared_parameters(mesh):
    """Each rank's share of their gradients is added up."""
    xs = [torch.randn(3, 5, 3, 8) for _ in range(2)]
    for placements in [[Shard(1)] * 2, [Shard(2)] * 2, [Shard(0), Replicate()]]:
        parts = [shard(x, mesh, p) for x, p in zip(xs, placements, strict=True)]
        weights = [torch.randn(8, requires_grad=True) for _ in range(2)]
        cos, sin = (t.requires_grad_() for t in tables(5, 4).values())
        for leaves, source in [(weights, {"base": 100.0}), ([cos, sin], {"cos": cos, "sin": sin})]:
            ys = FUSED.norm_rope(*parts, *weights, **source)
            wanted = reference.norm_rope(*xs, *weights, **source)
            assert_close([y.full_tensor() for y in ys], wanted)
            assert_close(
                torch.autograd.grad(ys, leaves, parts), torch.autograd.grad(wanted, leaves, xs)
            )


def errors(mesh):
    x = torch.randn(2, 4, 2, 8)
    for wrong in (shard(x, mesh, Shard(3)), DTensor.from_local(x, mesh, [Partial()])):
        with pytest.raises(ValueError, match="not over channels"):
            FUSED.rope(wrong, base=100.0)
    with pytest.raises(TypeError, match="plain tensor beside a DTensor"):
        FUSED.rope(shard(x, mesh, Shard(1)), x, base=100.0)
    with pytest.raises(IndexError, match="3 rows"):  # on both ranks, though only one has that token
        FUSED.rope(shard(x, mesh, Shard(1)), **tables(3, 4))


def train_beside(model, plain, own_batch):
    optimizers = [torch.optim.SGD(m.parameters(), 0.5, foreach=False) for m in (model, plain)]
    for _ in range(3):
        x = torch.randn(4, 5, 16)
        for m, batch, optimizer in zip((model, plain), (own_batch(x), x), optimizers, strict=True):
            optimizer.zero_grad()
            m(batch).square().mean().backward()
            optimizer.step()
    assert_close([p.full_tensor() for p in model.parameters()], list(plain.parameters()))


def fsdp(mesh):
    model, plain = stacks()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    train_beside(model, plain, lambda x: x.chunk(2)[dist.get_rank()])


def attend_locally(q, k, v):
    """torch 2.11 cannot multiply matrices that are sharded over heads."""
    y = Attention.attend(q.to_local(), k.to_local(), v.to_local())
    return DTensor.from_local(y, q.device_mesh, q.placements)


def tensor_parallel(mesh):
    model, plain = stacks()
    for layer in model:
        layer.attend = attend_locally
        plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
        parallelize_module(layer, mesh, plan | {"out": RowwiseParallel()})
        for name, weight in list(layer.named_parameters(recurse=False)):
            layer.register_parameter(name, torch.nn.Parameter(shard(weight, mesh, Replicate())))
    train_beside(model, plain, lambda x: x)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    device_mesh = init_device_mesh("cpu", (2,))
    for check in (
        sharded_tensors,
        other_entry_points,
        shared_parameters,
        errors,
        fsdp,
        tensor_parallel,
    ):
        torch.manual_seed(0)
        check(device_mesh)
    dist.destroy_process_group()
