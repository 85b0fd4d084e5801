"""What `patch` makes of modules that are written here. None of this needs another library."""

import ast
import copy
import functools
import importlib
import linecache
import re
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from parameterized import parameterized
from torch import nn

import fused_rope
from fused_rope import patch
from fused_rope._core import route
from tools import ROOT

pytestmark = pytest.mark.filterwarnings("error:fused_rope")


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def usual(x, cos, sin):
    return x * cos + turned(x) * sin


def function_of(rotate):
    def function(q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        return rotate(q, cos, sin), rotate(k, cos, sin)

    return function


apply_rotary_pos_emb = function_of(usual)


@pytest.fixture(autouse=True)
def _restore_the_function(monkeypatch):
    monkeypatch.setitem(globals(), "apply_rotary_pos_emb", apply_rotary_pos_emb)


def use(rotate):
    sys.modules[__name__].apply_rotary_pos_emb = function_of(rotate)


class Attention(nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rotary_pos_emb(q, k, cos, sin)


def inputs(width=16):
    shapes = [(2, 4, 7, 16), (2, 2, 7, 16), (2, 7, width), (2, 7, width)]
    return [torch.randn(shape) for shape in shapes]


def assert_patched_alike(module, arguments):
    expected = module(*arguments)
    assert patch(module, strict=True).patched == [""]
    actual = module(*arguments)
    torch.testing.assert_close(actual, expected)
    return actual


def assert_left_alone(model, reason):
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=re.escape(reason)):
        patch(model, strict=True)
    with pytest.warns(UserWarning, match=f"nothing was patched.*{re.escape(reason)}") as caught:
        handle = patch(model)
    assert caught[0].filename == __file__
    assert (handle.patched, list(map(type, model.modules()))) == ([], classes)
    assert reason in handle.skipped[""]
    return str(caught[0].message)


def adjacent(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def trailing(x, cos, sin):
    rest, x = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat((rest, usual(x, cos, sin)), -1)


def first_half_twice(x, cos, sin):
    return usual(x, *(table.chunk(2, -1)[0].tile(2) for table in (cos, sin)))


@parameterized.expand(
    [
        (usual, 16),
        (lambda x, cos, sin: usual(x, cos, -sin), 16),
        (adjacent, 16),
        (first_half_twice, 16),
        (lambda x, cos, sin: usual(x, cos.tile(2), sin.tile(2)), 8),
        (trailing, 6),
    ]
)
def test_one_name_may_mean_any_rotation(rotate, width):
    use(rotate)
    assert_patched_alike(Attention(), inputs(width))


def rest_first(x, cos, sin):
    x, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat((rest, usual(x, cos, sin)), -1)


def last_tokens(x, cos, sin):
    return usual(x, cos[..., -x.shape[-2] :, :], sin[..., -x.shape[-2] :, :])


@parameterized.expand(
    [
        ("no rotation", lambda x, cos, sin: 1.001 * usual(x, cos, sin)),
        ("no rotation", lambda x, cos, sin: usual(x, cos, sin) + 1e-4),
        ("no rotation", lambda x, cos, sin: usual(x, sin, cos)),
        ("no rotation", lambda x, cos, sin: usual(x, cos, sin).clamp(-500, 500)),
        ("no rotation", lambda x, cos, sin: x * cos + turned(x * sin)),
        ("no rotation", lambda x, cos, sin: x * cos + turned(x).detach() * sin),
        ("no rotation", lambda x, cos, sin: usual(x, cos.detach(), sin.detach())),
        ("no rotation", lambda x, cos, sin: x.copy_(usual(x, cos, sin))),
        ("no rotation", lambda x, cos, sin: usual(x, cos, sin).double()),
        ("part of a head", rest_first),
        ("some of the tokens", last_tokens),
    ]
)
def test_a_near_miss_is_left_alone_with_the_reason(reason, rotate):
    use(rotate)
    assert_left_alone(Attention(), reason)


class VariableAxis(nn.Module):
    def forward(self, q, k, cos, sin):
        return apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=self.axis)


class Child(Attention):
    def forward(self, *args):
        return super().forward(*args)


class OwnMethod(nn.Module):
    def apply_rope(self, x):
        return x.flip(-1)

    def forward(self, x):
        return self.apply_rope(x)


def prepare(q, k, cos, sin):
    return apply_rotary_pos_emb(q, k, cos, sin)


class Indirect(nn.Module):
    def forward(self, *args):
        return prepare(*args)


def through_a_list(function):
    held = [function]
    return functools.wraps(function)(lambda *args: held[0](*args))


class Decorated(nn.Module):
    @through_a_list
    def forward(self, q, k, cos, sin):
        return apply_rotary_pos_emb(q, k, cos, sin)


@parameterized.expand(
    [
        (VariableAxis, "given unsqueeze_dim"),
        (Child, "through super()"),
        (OwnMethod, "self.apply_rope"),
        (Indirect, "inside the function prepare"),
        (Decorated, "would never call"),
    ]
)
def test_a_call_that_cannot_be_redirected_is_skipped(cls, reason):
    assert_left_alone(cls(), reason)


class Switched(nn.Module):
    uses_rope = False

    def forward(self, q, k, cos, sin):
        if self.uses_rope:
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k


class RotaryTables(nn.Module):
    pass


@parameterized.expand(
    [
        (lambda: nn.Linear(2, 2), "It has no RoPE, or"),
        (Switched, "the settings of each Switched turn it off"),
        (lambda: nn.Sequential(RotaryTables()), "0 is a RotaryTables, so the rotation is written"),
        (lambda: nn.Sequential(fused_rope.RotaryEmbedding(8)), "fused_rope's own RotaryEmbedding"),
        (lambda: torch.fx.symbolic_trace(nn.ReLU()), "it is a graph"),
        (lambda: torch.jit.trace(Attention(), inputs()), "it is TorchScript"),
    ]
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_with_no_call_to_redirect_is_told_why(make, reason):
    assert_left_alone(make(), reason)


def test_the_call_that_the_warning_shows_gives_the_usual_rotation():
    (call,) = re.findall(r"^ +(q, k = .*)", assert_left_alone(nn.ReLU(), "no module"), re.MULTILINE)
    arguments = inputs()
    scope = dict(zip(("q", "k", "cos", "sin"), arguments, strict=True))
    exec(call, vars(fused_rope).copy(), scope)
    torch.testing.assert_close((scope["q"], scope["k"]), Attention()(*arguments))


def test_every_documented_name_is_one_function_that_imports_no_other_library():
    program = f"""
        import sys
        from fused_rope import patch
        from fused_rope.integrations import diffusers, transformers
        from {__name__} import Normed
        assert patch is diffusers.patch is transformers.patch and patch(Normed()).fused_norms
        assert not {{"transformers", "diffusers", "kernels", "timm"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], cwd=ROOT, check=True)


def apply_rot_embed_cat(x, emb, half=False):
    sin, cos = emb.chunk(2, -1)
    return (usual if half else adjacent)(x, cos, sin)


class WithPrefix(nn.Module):
    def forward(self, x, table):
        rotated = apply_rot_embed_cat(x[:, :, self.prefix :], table, half=self.half)
        return torch.cat([x[:, :, : self.prefix], rotated], dim=2)


@parameterized.expand([(0,), (3,)])
def test_sin_then_cos_after_a_prefix_with_a_flag_that_is_known_only_at_run_time(prefix):
    plain, module = WithPrefix(), WithPrefix()
    patch(module, strict=True)
    x, table = torch.randn(2, 4, 7, 16, requires_grad=True), torch.randn(7 - prefix, 32)
    for half in (False, True):
        for m in (plain, module):
            vars(m).update(prefix=prefix, half=half)
        with mock.patch.object(route, "rope", wraps=route.rope) as launch:
            actual, expected = module(x, table), plain(x, table)
        assert launch.call_args.args[3][0]._base is not None  # its `out` is a part of the cat
        torch.testing.assert_close(actual, expected)
        gradients = [torch.autograd.grad(y, x, x.detach()) for y in (actual, expected)]
        torch.testing.assert_close(*gradients)


SOURCE = f"""
import torch
from {__name__} import apply_rotary_pos_emb

class Layer(torch.nn.Module):
    def forward(self, q, k, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return torch.cat((q[:, :2] + k, k), 1), "a"
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """A layer from a file of its own, and that file."""
    file = tmp_path / "edited_layer.py"
    file.write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(file.stem).Layer(), file
    del sys.modules[file.stem]


@pytest.mark.parametrize(
    "old, new",
    [("+ k", "- k"), ("+ k, k", "+ k, q"), ('"a"', '"b"'), ('1), "a"', ""), (SOURCE, "")],
)
def test_after_an_edit_of_its_file_the_code_that_was_imported_runs(imported, old, new):
    layer, file = imported
    file.write_text(SOURCE.replace(old, new))
    assert_left_alone(layer, "source")


def test_an_edit_that_leaves_the_method_the_same_or_comes_later_is_no_obstacle(imported):
    (layer, file), arguments = imported, inputs()
    expected = layer(*arguments)[0]
    file.write_text("# New lines.\n\n" + SOURCE.replace("sin)\n", "sin)  # a comment\n"))
    patch(layer, strict=True)
    file.write_text(SOURCE.replace("+ k", "- k"))
    twin = copy.deepcopy(layer)
    assert patch(twin, strict=True).patched == [""]
    torch.testing.assert_close(twin(*arguments)[0], expected)


def test_a_notebooks_cell_whose_statements_are_compiled_one_by_one(monkeypatch):
    name, scope = "<cell>", {"__name__": __name__}
    monkeypatch.setitem(linecache.cache, name, (0, None, SOURCE.splitlines(True), name))
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), scope)
    assert patch(scope["Layer"](), strict=True).patched == [""]


@parameterized.expand([(False,), (True,)])
def test_a_call_that_was_not_probed_warns_and_runs_the_original(compiled):
    module, (q, k, cos, sin) = Attention(), inputs()
    expected = module(q, k[:1], cos, sin)
    patch(module, strict=True)
    run = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    with pytest.warns(RuntimeWarning, match="the model's own apply_rotary_pos_emb"):
        torch.testing.assert_close(run(q, k[:1], cos, sin), expected)


def test_what_the_original_rejects_is_still_rejected():
    module = Attention()
    patch(module, strict=True)
    with pytest.raises(RuntimeError, match="must match the size"):
        module(*inputs(width=8))


def test_probing_neither_needs_nor_disturbs_the_callers_state():
    use(usual)  # a new function, so that it is probed here
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert patch(Attention()).patched == [""]
    assert torch.equal(torch.get_rng_state(), state)


class Normed(nn.Module):
    def __init__(self, make=lambda: nn.RMSNorm(16, eps=0.5)):
        super().__init__()
        self.q_norm, self.k_norm = make(), make()
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, q, k, cos, sin):
        q = self.q_norm(q)
        k = self.k_norm(k)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k


class Scaled(Normed):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q)
        k = self.k_norm(k)
        k = 2 * k
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k


class UsedTwice(Normed):
    def forward(self, q, k, cos, sin):
        q = self.q_norm(q)
        k = self.k_norm(k)
        rotated, k = apply_rotary_pos_emb(q, k, cos, sin)
        return rotated + q, k


class Overwritten(Normed):
    def forward(self, q, k, cos, sin):
        source = q.clone()
        q = self.q_norm(source)
        k = self.k_norm(k)
        source += 1
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k


class Weightless(nn.Module):
    eps = 0.5

    def forward(self, x):
        return nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps)


class Widening(Weightless):
    def forward(self, x):
        return super().forward(x.float())


class OwnCall(nn.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def with_unequal_eps():
    module = Normed()
    module.k_norm.eps = 2.0
    return module


@parameterized.expand(
    [
        (Normed, True),
        (lambda: Normed(Weightless), True),
        (lambda: Normed(lambda: nn.LayerNorm(16, bias=False)), False),
        (lambda: Normed(Widening), False),
        (lambda: Normed(lambda: OwnCall(16)), False),
        (with_unequal_eps, True),
        (Scaled, False),
        (UsedTwice, False),
        (Overwritten, False),
    ]
)
def test_a_norm_is_fused_only_if_it_is_an_rms_norm_that_feeds_rope_alone(make, fused):
    module, arguments = make(), inputs()
    assert_patched_alike(module, arguments)
    with torch.profiler.profile() as profile:
        module(*arguments)
    ran_alone = {"aten::rms_norm", "aten::layer_norm"} & {event.name for event in profile.events()}
    assert bool(ran_alone) != fused


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


@pytest.mark.parametrize("when", ["before patch", "after patch", "before a copy"])
@pytest.mark.parametrize(
    "owner, name", [(nn.functional, "rms_norm"), (torch, "rms_norm"), (nn.RMSNorm, "__call__")]
)
def test_what_a_norm_calls_may_be_replaced_at_any_time(owner, name, when, monkeypatch):
    module, arguments = Normed(), inputs()
    plain = copy.deepcopy(module)
    handle = None if when == "before patch" else patch(module)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    handle = handle or patch(module)
    module = copy.deepcopy(module) if when == "before a copy" else module
    torch.testing.assert_close(module(*arguments), plain(*arguments))
    assert (handle.patched, handle.fused_norms) == ([""], [])


def test_the_handle_follows_what_happens_to_the_model():
    module = Normed()
    handle = patch(module)
    assert (handle.patched, handle.fused_norms, handle.skipped) == ([""], [""], {})
    module.q_norm, module.k_norm = nn.Sequential(module.q_norm), nn.Sequential(module.k_norm)
    assert (handle.patched, handle.fused_norms, handle.skipped) == ([""], [], {})
    use(adjacent)
    assert handle.patched == [] and "apply_rotary_pos_emb, or what" in handle.skipped[""]
    handle.undo()
    assert (handle.patched, handle.skipped) == ([], {})


class WithSteps(Normed):
    """Its `forward` is made from the steps of a case."""

    def __init__(self):
        super().__init__()
        self.relu, self.same = nn.ReLU(inplace=True), nn.Identity()
        self.proj, self.block = nn.Linear(16, 16), nn.ModuleDict({"relu": self.relu})

    def clear(self):
        self.q_norm.weight.data.zero_()


def negate(x):
    return x.neg_()


ROTATE = "q, k = apply_rotary_pos_emb(q, k, cos, sin)"
JOIN = "q = torch.cat([q, k], dim=1)"
# What runs up to the result, and whether q's norm can still be fused. x and y are one tensor.
STEPS = [
    (f"q = self.q_norm(x); self.relu(x); {ROTATE}", False),
    (f"q = self.q_norm(x); self.relu(y); {ROTATE}", False),
    (f"q = self.q_norm(x); negate(x[:1]); {ROTATE}", False),
    (f"q = self.q_norm(x); nn.functional.relu(x, True); {ROTATE}", False),
    (f"q = self.q_norm(x); self.block.relu(x); {ROTATE}", False),
    (f"q = self.q_norm(x); self.clear(); {ROTATE}", False),
    (f"a = self.proj(x); q = self.q_norm(self.same(a)); self.relu(a); {ROTATE}", False),
    (f"a = self.proj(x); b = [a]; q = self.q_norm(a); self.relu(b[0]); {ROTATE}", False),
    (f"a, b = self.proj(x).expand(2, *x.shape); q = self.q_norm(a); negate(b); {ROTATE}", False),
    (f"a = self.q_norm(x); q = a.view(a.shape); self.relu(a); {ROTATE}", False),
    ("q, k = apply_rotary_pos_emb(self.q_norm(x), self.relu(x), cos, sin)", False),
    (f"q = apply_rot_embed_cat(x, table); self.relu(x); {JOIN}", False),
    (f"q = apply_rot_embed_cat(x, table); self.relu(table); {JOIN}", False),
    (f"q = apply_rot_embed_cat(self.q_norm(x), table); self.relu(x); {JOIN}", True),
    (f"q = self.q_norm(x)[..., :16]; {ROTATE}", False),
    (f"q = self.q_norm(self.proj(x)); self.relu(x); {ROTATE}", True),
    (f"q = self.q_norm(self.relu(x)); k = self.k_norm(x); {ROTATE}", True),
    (f"q = self.q_norm(x); {ROTATE}; self.relu(x)", True),
]


@pytest.mark.parametrize("steps, fused", STEPS)
def test_nothing_waits_past_a_call_that_may_write_to_it(steps, fused, tmp_path):
    file, scope = tmp_path / "steps.py", dict(globals())
    body = "".join(f"    {step}\n" for step in [*steps.split("; "), "return q, k"])
    file.write_text(f"def forward(self, x, y, k, cos, sin, table):\n{body}")
    exec(compile(file.read_text(), file, "exec"), scope)
    module = type("Steps", (WithSteps,), {"forward": scope["forward"]})()
    plain, arguments = copy.deepcopy(module), [*inputs(), torch.randn(7, 32)]
    assert patch(module, strict=True).fused_norms == [""] * fused
    with torch.no_grad(), mock.patch.object(route, "norm_rope", wraps=route.norm_rope) as launch:
        results = [m(*copy.deepcopy([arguments[0], *arguments])) for m in (module, plain)]
    torch.testing.assert_close(*results)
    assert launch.called == fused


def test_undo_refuses_to_drop_a_class_that_was_added_later():
    module = Attention()
    handle = patch(module)
    module.__class__ = type("Sharded", (type(module),), {})
    with pytest.raises(RuntimeError, match="has become a Sharded"):
        handle.undo()


@parameterized.expand([("llama", False, "model is a str"), (Attention(), 1, "strict is a int")])
def test_a_wrong_type_is_named(model, strict, message):
    with pytest.raises(TypeError, match=message):
        patch(model, strict=strict)
