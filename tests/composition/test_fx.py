"""The ways through torch.fx.symbolic_trace and TorchScript that docs/pytorch.md gives."""

import pickle

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from fused_rope import RotaryEmbedding, fused_norm_rope, fused_rope, fused_rope_to_cache

fx.wrap("fused_rope")
fx.wrap("fused_norm_rope")
fx.wrap("fused_rope_to_cache")


class Tracer(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, RotaryEmbedding) or super().is_leaf_module(module, name)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rope = RotaryEmbedding(8)

    def forward(self, x, positions):
        q, k = fused_norm_rope(x, x.sin(), None, None, base=100.0, positions=positions)
        q, k = self.rope(q, k, positions=positions)
        return fused_rope(q + k, base=100.0, positions=positions)


def inputs(tokens):
    return torch.randn(2, tokens, 3, 8), torch.randperm(tokens)


def test_wrapped_functions_and_a_leaf_module_are_one_node_each():
    layer = Layer()
    traced = pickle.loads(pickle.dumps(fx.GraphModule(layer, Tracer().trace(layer))))
    targets = [node.target for node in traced.graph.nodes]
    assert [targets.count(t) for t in (fused_norm_rope, "rope", fused_rope)] == [1, 1, 1]
    arguments = inputs(5)
    assert_close(traced(*arguments), layer(*arguments))


def test_a_wrapped_cache_step_still_writes():
    def step(x, cache, slots):
        return fused_rope_to_cache(x, x, None, cache, None, slots, base=100.0, offset=0)

    x, cache = torch.randn(2, 5, 3, 8), torch.zeros(2, 5, 3, 8)
    fx.symbolic_trace(step)(x, cache, torch.arange(10).view(2, 5))
    assert_close(cache, fused_rope(x, base=100.0))


@pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")
def test_a_scripted_module_may_hold_a_traced_one():
    class Outer(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, positions):
            return -self.layer(x, positions)

    scripted = torch.jit.script(Outer(torch.jit.trace(Layer(), inputs(5))))
    arguments = inputs(7)
    assert_close(scripted(*arguments), -Layer()(*arguments))
