"""How the options get from the public functions to the operators and to the extension."""

import collections
import inspect
from unittest import mock

import pytest
import torch

import fused_rope
from fused_rope._core import Call, Norm, Options, native, ops, options
from fused_rope._functional import Keywords


@pytest.mark.parametrize("name", ["rope", "norm_rope", "rope_to_cache"])
def test_each_keyword_reaches_the_field_of_its_name(name):
    function = getattr(fused_rope, f"fused_{name}")
    parameters = inspect.signature(function).parameters.values()
    tensors = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    keywords = {keyword: keyword for keyword in Keywords.__annotations__}
    for given in (keywords, {"offset": 0}):
        with mock.patch.dict(function.__globals__, {f"_{name}": (called := mock.MagicMock())}):
            function(*tensors, **given)
        assert Options(**{"layout": None} | given) in called.call_args.args


def test_an_extension_that_expects_other_fields_is_refused(monkeypatch):
    swapped = [fields.replace("cos, sin", "sin, cos") for fields in native.kernels.fields]
    monkeypatch.setattr(native.kernels, "fields", swapped)
    with pytest.raises(ImportError, match="built from another version"):
        native._load()


def test_an_operator_can_gain_options(monkeypatch):
    """A call from before they were added, as in a saved program, gets their defaults."""
    wider = collections.namedtuple("Options", ["scale", *Options._fields])
    wider_norm = collections.namedtuple("Norm", [*Norm._fields, "across"])
    added = (*options.ADDED_PARAMETERS, "float scale=1.0", "bool across=False")
    monkeypatch.setattr(options, "ADDED_PARAMETERS", added)
    monkeypatch.setattr(ops, "library", torch.library.Library("grown", "DEF"))
    inputs = "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, bool? norm, float eps, "
    inputs += "float weight_offset"
    grown = ops.Operator("grown", inputs, "Tensor[]", norm=wider_norm, o=wider)
    seen = []
    ops.library.impl("grown", grown.bound(lambda call: seen.append(call) or ()), "CPU")

    xs, offset = (torch.ones(1), None), torch.tensor(3)
    norm, o = Norm(None, None, True, 0.1, 0.0), Options(base=2.0, offset=offset)
    old = zip(ops.NORM_ROPE.names, ops.NORM_ROPE.arguments(Call(xs, o, norm)), strict=True)
    torch.ops.grown.grown(**dict(old))
    wanted = [
        Call(xs, wider(scale, *o), wider_norm(*norm, across))
        for scale, across in [(1.0, False), (2.0, False), (1.0, True)]
    ]
    for call in wanted:
        grown(call)
    assert seen == [wanted[0], *wanted]


def test_an_operator_refuses_arguments_that_it_does_not_have():
    arguments = ops.ROPE.arguments(Call((torch.ones(1, 2, 1, 4),), Options(base=2.0)))
    for args, kwargs in [([False], {}), ([], {"transpose": True}), ([], {"scale": 2.0})]:
        with pytest.raises(TypeError, match="its schema does not have"):
            torch.ops.fused_rope.rope.default(*arguments, *args, **kwargs)
