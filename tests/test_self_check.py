"""python -m fused_rope."""

from fused_rope import __main__ as self_check
from fused_rope import _native, fused_rope


def test_it_passes_and_names_every_instruction_set(capsys):
    assert self_check._main() == 0
    output = capsys.readouterr().out
    for name in _native.kernels.instruction_sets():
        assert f"cpu ({name}): matches the reference" in output


def test_it_fails_when_a_kernel_is_wrong(capsys, monkeypatch):
    monkeypatch.setattr(
        self_check, "fused_rope", lambda *xs, **k: fused_rope(*xs, **k, inverse=True)
    )
    assert self_check._main() == 1
    assert "MISMATCH" in capsys.readouterr().out
