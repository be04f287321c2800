"""The run folder's own files, as users may leave them."""

import sys

import pytest

from rlplug import RlplugError
from rlplug.runs import curves
from rlplug.runs.folder import RunFolder


def test_blank_lines_and_a_torn_last_line_are_no_metrics(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'\n{"step": 1}\r\n  \n\r\n{"step": 2}\n\n{"step": 3, "lo')
    assert RunFolder(tmp_path).metrics() == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize("line", [b'{"step": 2, "lo', b"[1]", b'{"loss": 1}', b"\xff\xfe\x00", b"\0\0\0"])
def test_a_damaged_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + line + b'\n{"step": 3}\n')
    with pytest.raises(RlplugError, match=r"metrics\.jsonl, line 2"):
        RunFolder(tmp_path).metrics()


@pytest.mark.parametrize("text", [None, "", "\n# nothing\n", "seed: 0\nmodel: {}\n", "- a", "a: [", "\0"])
def test_a_config_that_is_missing_empty_or_cut_short_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(RlplugError, match=r"config\.yaml.*Restore it"):
        RunFolder(tmp_path).config()


def test_a_drawing_keeps_nothing_of_the_one_before(tmp_path):
    few = [{"step": step, "reward/mean": step / 4, "grad_norm": 1.0} for step in range(1, 4)]
    many = [{"step": step} | dict.fromkeys(curves.PANELS, -100.0 * step) for step in range(90)]
    for name, rows in {"first": few, "other": many, "again": few}.items():
        curves.draw_curves(rows, tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "again").read_bytes() != (tmp_path / "other").read_bytes()


@pytest.mark.curves
def test_without_matplotlib_runs_finish_and_say_so_once(train, monkeypatch, caplog):
    for name in ("matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))):
        monkeypatch.setitem(sys.modules, name, None)
    curves._figure.cache_clear()
    try:
        results = [train("trainer.steps=1") for _ in range(2)]
    finally:
        curves._figure.cache_clear()
    assert [RunFolder(result.run_dir).info()["status"] for result in results] == ["finished"] * 2
    assert caplog.text.count("curves.png is skipped") == 1 and not (results[0].run_dir / "curves.png").exists()
