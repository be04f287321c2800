"""Runs that a release stored keep the tasks that it read from their rows, right or wrong.

`stored/first-reader` holds a run of the model in `stored/format-1`, on a file with many of the misread forms.
`tasks.json` has further files, with the training and held-out tasks that the same release made of each.
"""

import json
import shutil

import pyarrow
import pytest
from helpers import ROOT
from pyarrow import parquet
from row_helpers import save_rows

import rlplug
from rlplug.runs.records import task_lines

STORED = ROOT / "tests/stored/first-reader"
CASES = json.loads((STORED / "tasks.json").read_text("utf-8"))


@pytest.mark.parametrize("name", CASES)
def test_rows_are_read_as_they_were_and_a_misreading_is_warned_of(tmp_path, caplog, name):
    case = CASES[name]
    if name.endswith(".parquet"):
        columns = {key: pyarrow.array(values).cast(kind) for key, (kind, values) in case["content"].items()}
        parquet.write_table(pyarrow.table(columns), path := tmp_path / name)
    else:
        path = save_rows(tmp_path, case["content"], name)
    split = rlplug.component("task", case["task"], path=path, reader_version=1, **case["options"]).load()
    assert [list(map(json.loads, task_lines(tasks))) for tasks in (split.train, split.held_out)] == case["tasks"]
    assert ("they were misread" in caplog.text) == case["misread"]


def test_a_stored_run_resumes_and_evaluates_on_its_own_tasks(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    shutil.copytree(ROOT / "tests/stored/format-1/model", "model")
    expected = json.loads((STORED / "expected.json").read_text())
    for steps in (2, 3):  # The second time, it resumes from a config that this version wrote.
        *_, last = rlplug.train(f"trainer.steps={steps}", run_dir="run", resume=True).metrics
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert rlplug.evaluate("run")["eval/reward"] == pytest.approx(expected["eval/reward"])
    assert "rows.csv, line 2 has the prompt" in caplog.text
