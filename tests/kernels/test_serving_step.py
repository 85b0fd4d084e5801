"""The cache step's norm of v, q_nope, `out` and scales, on every back end, against float64."""

import random

import pytest
import torch

from fused_rope import RotaryEmbedding, fused_rope_to_cache, reference
from tests import support
from tests.support import DTYPES, FLOAT8, assert_rounded_once, exactly, randn, scattered, tensor

pytestmark = pytest.mark.usefixtures("backend")
each_function = pytest.mark.parametrize("function", [fused_rope_to_cache, reference.rope_to_cache])
BLOCKS, BLOCK_SIZE = 5, 8
POISON = 3.0


def filled(*shape, dtype):
    return torch.full(shape, POISON, device=support.backend.device).to(dtype)


def step(heads, dims, dtype, storage=None, tokens=5, nope=0):
    """Arguments for packed tokens, of which the second is skipped. `heads` and `dims` are those of
    q and of k and v."""
    slots = torch.randperm(BLOCKS * BLOCK_SIZE)[:tokens].to(support.backend.device)
    slots[1:2] = -1
    arguments = {
        "q": randn(tokens, heads[0], dims[0], dtype=dtype),
        "k": randn(tokens, heads[1], dims[0], dtype=dtype),
        "v": randn(tokens, heads[1], dims[1], dtype=dtype),
        "k_cache": filled(BLOCKS, BLOCK_SIZE, heads[1], dims[0], dtype=storage or dtype),
        "v_cache": filled(BLOCKS, BLOCK_SIZE, heads[1], dims[1], dtype=storage or dtype),
        "slots": slots,
        "layout": "thd",
        "positions": support.randint(0, 9, tokens),
        **support.tables(9, dims[0] // 2),
    }
    if nope:
        arguments["q_nope"] = randn(tokens, heads[0], nope, dtype=dtype)
    if storage:
        arguments["out"] = filled(tokens, heads[0], nope + dims[0], dtype=storage)
    return arguments


def scales(count):
    return randn(count).abs() + 0.05


def check(arguments, function=fused_rope_to_cache):
    a = {name: exactly(value) for name, value in arguments.items()}
    a = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in a.items()}
    result = function(**arguments)
    assert result is arguments.get("out", result)

    rope = {n: a[n] for n in ("cos", "sin", "positions", "interleaved", "rotary_dim") if n in a}
    normalised = a.get("norm", [name for name in "qkv" if f"{name}_weight" in a])
    kept, wanted = a["slots"] >= 0, {}
    for name in "qkv" if a["v"] is not None else "qk":
        x = a[name]
        if name in normalised:
            axes = (1, 2) if a.get("across_heads") and name != "v" else -1
            x = x * (x.square().mean(axes, keepdim=True) + 1e-6).rsqrt()
            if (weight := a.get(f"{name}_weight")) is not None:
                x = x * (a.get("weight_offset", 0) + weight).view(-1, x.shape[-1])
        wanted[name] = x if name == "v" else reference.rope(x, layout="thd", **rope)
    wanted["q"][~kept] = a["q"][~kept]
    if "q_nope" in a:
        wanted["q"] = torch.cat((a["q_nope"], wanted["q"]), -1)

    for name, exact in wanted.items():
        target = result if name == "q" else arguments[f"{name}_cache"]
        scale = torch.as_tensor(a.get(f"{name}_scale", 1), dtype=torch.float32).view(-1, 1).double()
        error = 4e-6 * support.largest(exact) / scale.min()
        error *= 1e-8 if target.dtype == torch.float64 else 1
        exact = (exact / scale).clamp(*(torch.finfo(target.dtype).max * sign for sign in (-1, 1)))
        stored = exactly(target)
        if name != "q":
            rows = stored.flatten(0, 1).clone()
            stored, exact = rows[a["slots"][kept]], exact[kept]
            rows[a["slots"][kept]] = POISON
            assert (rows == POISON).all()
        assert_rounded_once(stored.to(target.dtype), exact, error)


@each_function
@pytest.mark.parametrize("storage", [None, *FLOAT8], ids=str)
def test_mla(function, storage):
    for dtype, tokens in zip(DTYPES, (1, 19, 3, 2), strict=True):
        arguments = step((6, 1), (64, 512), dtype, storage, tokens, nope=512)
        cache = filled(BLOCKS, BLOCK_SIZE, 1, 576, dtype=storage or dtype)
        arguments |= {"k_cache": cache[..., 512:], "v_cache": cache[..., :512], "interleaved": True}
        arguments["v_weight"] = randn(512, dtype=dtype)
        if storage:
            arguments |= {"q_scale": 0.3, "k_scale": tensor(0.02), "v_scale": tensor([0.02])}
        check(arguments, function)


@each_function
@pytest.mark.parametrize("storage", FLOAT8, ids=str)
def test_scales_for_each_head(function, storage):
    """The CPU takes 37 heads in more than one group."""
    for dtype, norm, heads in zip(DTYPES, ("qkv", "qk", "", "v"), (7, 37, 4, 1), strict=True):
        arguments = step((heads, 5), (128, 128), dtype, storage, tokens=3) | {"norm": norm}
        arguments |= {f"{name}_weight": randn(128, dtype=dtype) for name in norm[:2]}
        arguments |= {"q_scale": scales(heads), "k_scale": scales(10)[::2], "v_scale": scales(5)}
        check(arguments, function)


def test_a_norm_across_wide_heads_beside_a_narrow_v():
    """A GPU gives v a launch of its own, which must have no room made for so many angles."""
    arguments = step((2, 1), (2048, 128), torch.bfloat16, tokens=2)
    norm = {"norm": "qkv", "across_heads": True}
    tables = RotaryEmbedding(2048).tables(torch.arange(9, device=support.backend.device))
    arguments |= dict(zip(("cos", "sin"), tables, strict=True))
    computed = {"cos": None, "sin": None, "base": 1e4}
    check(arguments | norm, lambda **given: fused_rope_to_cache(**given | computed))


def test_any_step():
    for seed in range(80):
        pick = random.Random(seed).choice
        dtype, storage = pick([*DTYPES, torch.bfloat16]), pick([None, *FLOAT8])
        heads = pick([1, 3, 4, 9]), pick([1, 2, 5])
        dims = pick([6, 32, 64, 72, 96, 128]), pick([3, 16, 64, 192, 256, 512])
        a = step(heads, dims, dtype, storage, pick([1, 2, 5, 21]), pick([0, 0, 5, 128, 512, 640]))
        a |= {"norm": pick(["", "q", "v", "vk", "qk", "qkv"]), "weight_offset": pick([0.0, 1.0])}
        a |= {"interleaved": pick([False, True]), "across_heads": pick([False, False, True])}
        if dims[0] > 32 and pick([False, False, True]):
            a |= {"rotary_dim": 32, **support.tables(9, pick([16, 32]))}
        for name, count in zip("qkv", (*heads, heads[1]), strict=True):
            width = a[name].shape[-1] * (count if a["across_heads"] and name != "v" else 1)
            if name in a["norm"] and pick([False, True, True]):
                a[f"{name}_weight"] = randn(width, dtype=pick([dtype, torch.float32]))
            if storage:
                a[f"{name}_scale"] = pick([1, 0.01, tensor(3.0), scales(count)])
        if storage and pick([False, False, True]):
            del a["out"], a["q_scale"]
        elif storage and pick([False, True]):
            a["out"] = scattered(a["out"].float(), pick([(1, 0, 2), (2, 1, 0)])).to(storage)
        if "v" not in a["norm"] and pick([False, False, True]):
            a |= {"v": None, "v_cache": None, "v_scale": 1}
        check(a)


@each_function
@pytest.mark.parametrize("across_heads", [False, True])
def test_out_may_be_q_itself(function, across_heads):
    arguments = step((4, 2), (128, 128), torch.bfloat16) | {"norm": "qk"}
    qkv = randn(5, 8, 128, dtype=torch.bfloat16)
    arguments |= dict(zip("qkv", qkv.split([4, 2, 2], 1), strict=True))
    rest, version = qkv[:, 4:].clone(), qkv._version
    check(arguments | {"out": qkv[:, :4], "across_heads": across_heads}, function)
    assert torch.equal(qkv[:, 4:], rest) and qkv._version > version


@pytest.mark.parametrize("storage", FLOAT8, ids=str)
def test_every_bfloat16_is_rounded_as_torch_does_and_saturates(storage):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(32, 4, 512)
    largest = torch.finfo(storage).max
    for scale, dim in [(1, 64), (0.75, 64), (tensor([3.0, 0.37, 2.0**-140, 3e38]), 64), (0.3, 6)]:
        arguments = step((4, 4), (dim, 512), torch.bfloat16, storage, 32, nope=512)
        arguments |= dict.fromkeys(("v", "q_nope"), every.to(support.backend.device))
        arguments["slots"] = torch.arange(32, device=support.backend.device)
        out = fused_rope_to_cache(**arguments, q_scale=scale, v_scale=scale)
        wanted = every.float() / torch.as_tensor(scale).cpu().view(-1, 1)
        wanted = wanted.clamp(-largest, largest).to(storage)
        for stored in (out[..., :512].cpu(), arguments["v_cache"].flatten(0, 1)[:32].cpu()):
            is_nan = wanted.float().isnan()
            assert torch.equal(stored.float().isnan(), is_nan)
            assert torch.equal(stored.view(torch.uint8)[~is_nan], wanted.view(torch.uint8)[~is_nan])


@pytest.mark.parametrize("storage", FLOAT8, ids=str)
def test_keys_at_position_0_are_rounded_as_torch_does(storage):
    """The rotation leaves them as they are, and many of their quotients are then all but ties."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).view(32, 16, 128)
    every, largest = every.nan_to_num(0, 0, 0), torch.finfo(storage).max
    for scale in (0.3, 7.0):
        arguments = step((16, 16), (128, 128), torch.bfloat16, storage, 32)
        arguments |= dict.fromkeys("qk", every.to(support.backend.device))
        arguments |= {"cos": None, "sin": None, "base": 1e4}
        arguments["slots"] = torch.arange(32, device=support.backend.device)
        arguments["positions"].zero_()
        out = fused_rope_to_cache(**arguments, q_scale=scale, k_scale=scale)
        wanted = (every.float() / torch.tensor([scale])).clamp(-largest, largest).to(storage)
        for stored in (out, arguments["k_cache"].flatten(0, 1)[:32]):
            assert torch.equal(stored.cpu().float(), wanted.float())


@pytest.mark.parametrize("exponent", [-120, -60, 60, 120])
def test_a_norm_with_a_huge_or_tiny_scale(exponent):
    arguments = step((2, 2), (128, 128), torch.bfloat16, FLOAT8[0])
    weight = randn(128) * 2.0**exponent
    check(arguments | {"norm": "k", "k_weight": weight, "k_scale": 0.3 * 2.0**exponent})


def test_each_layout_gives_the_same_step():
    def run(layout):
        torch.manual_seed(0)
        arguments = step((3, 1), (16, 32), torch.float16, tokens=6, nope=32)
        for name in ("q", "k", "v", "q_nope", "slots", "positions") if layout != "thd" else ():
            x = arguments[name].unflatten(0, (2, 3))
            arguments[name] = x.permute([*map("bshd".index, layout)]) if x.dim() == 4 else x
        del arguments["cos"], arguments["sin"], arguments["layout"]
        q = RotaryEmbedding(16, layout=layout).rope_to_cache(**arguments, v_weight=randn(32))
        assert q.is_contiguous()
        q = q if layout == "thd" else q.permute([*map(layout.index, "bshd")]).flatten(0, 1)
        return q, arguments["k_cache"], arguments["v_cache"]

    for layout in ("bshd", "sbhd", "bhsd"):
        assert all(map(torch.equal, run(layout), run("thd")))


def test_with_out_nothing_is_allocated():
    arguments = step((4, 1), (64, 512), torch.bfloat16, FLOAT8[0], nope=512)
    arguments |= {"v_weight": randn(512), "q_scale": 0.5, "k_scale": tensor(2.0)}
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fused_rope_to_cache(**arguments)
    names = [event.name() for event in profile.kineto_results.events()]
    assert "fused_rope::rope_to_cache_into" in names and "[memory]" not in names


FAULTS = [
    (lambda a: {"k_cache": a["k_cache"].view(torch.uint8)}, TypeError, r"k_cache.view\(torch.flo"),
    (lambda a: {"out": a["out"].view(torch.uint8)}, TypeError, r"out.view\(torch.float8_e4m3fn\)"),
    (lambda a: {"k_cache": a["k_cache"].flatten(0, 1)}, ValueError, r"k_cache.unsqueeze\(1\)"),
    (lambda a: {"v_cache": a["v_cache"][:, :, 0]}, ValueError, r"v_cache.unsqueeze\(2\)"),
    (lambda a: {"out": a["out"][..., 32:]}, ValueError, r"expected \[5, 3, 48\]"),
    (lambda a: {"out": a["out"].half()}, TypeError, "out has dtype"),
    (lambda a: {"out": (a["out"],)}, TypeError, "out is a tuple"),
    (lambda a: {"out": a["out"][:1].expand(5, 3, 48)}, ValueError, "out is expanded"),
    (lambda a: {"out": (x := randn(5, 3, 48)), "q": x[..., :16]}, ValueError, "out overlaps q;"),
    (lambda a: {"out": (x := randn(5, 3, 48)), "q_nope": x[..., :32]}, ValueError, "laps q_nope"),
    (lambda a: {"out": randn(5, 3, 48).requires_grad_()}, RuntimeError, "out"),
    (lambda a: {"q_nope": a["q_nope"][:, :2]}, ValueError, "q_nope has shape"),
    (lambda a: {"q_nope": a["q_nope"].half()}, TypeError, "q_nope has dtype"),
    (lambda a: {"q_nope": a["q_nope"].requires_grad_()}, RuntimeError, "q_nope requires grad"),
    (lambda a: {"v_weight": randn(16)}, ValueError, r"v_weight has shape \[16\]; expected \[32\]"),
    (lambda a: {"v_weight": randn(32), "norm": True}, ValueError, "v_weight .* norm is True"),
    (lambda a: {"v_weight": randn(32).requires_grad_()}, RuntimeError, "v_weight requires grad"),
    (lambda a: {"v": randn(5, 1, 520), "norm": "v"}, ValueError, "v has head size 520"),
    (lambda a: {"v": None}, ValueError, "v_cache was given, but v is None"),
    (lambda a: {"v_cache": None}, TypeError, "v_cache is a NoneType"),
    (lambda a: {"v": None, "v_cache": None, "norm": "kv"}, ValueError, "but v is None"),
    (lambda a: {"v": None, "v_cache": None, "v_scale": 2.0}, ValueError, "v_scale was given"),
    (lambda a: {"norm": "qq"}, ValueError, "norm is 'qq'"),
    (lambda a: {"out": None, "q_scale": 2}, ValueError, "expected a float8 out="),
    (lambda a: {"q_scale": scales(2)}, ValueError, r"q_scale has shape \[2\].* or \[3\]"),
    (lambda a: {"q_scale": scales(3)[:, None]}, ValueError, "q_scale has shape"),
    (lambda a: {"q_scale": True}, TypeError, "q_scale is a bool"),
    *(
        (lambda a, number=number: {"k_scale": number}, ValueError, "k_scale is")
        for number in (0, -1.0, 1e-60, 1e60, float("nan"))
    ),
    (lambda a: {"slots": a["slots"] + 40}, IndexError, "slots holds"),
]


@each_function
@pytest.mark.parametrize("backend", support.CPUS[:1], indirect=True)
def test_bad_arguments_write_nothing(function):
    for change, error, message in FAULTS:
        arguments = step((3, 1), (16, 32), torch.float32, FLOAT8[0], nope=32)
        with pytest.raises(error, match=message):
            function(**arguments | change(arguments))
        for name in ("out", "k_cache", "v_cache"):
            assert (arguments[name].float() == POISON).all(), message


def test_the_views_that_errors_suggest_work():
    arguments = step((3, 2), (16, 16), torch.bfloat16, FLOAT8[0])
    for name in ("k_cache", "v_cache"):
        pool = arguments[name].flatten(0, 1).view(torch.uint8)
        arguments[name] = pool.view(torch.float8_e4m3fn).unsqueeze(1)
    check(arguments)
