"""Forks, and runs that were resumed with other options."""

import json
from pathlib import Path

import pytest

import rlplug
from rlplug.runs.folder import RunFolder
from rlplug.viewer.curves import panels
from rlplug.viewer.library import ViewedFolder
from rlplug.viewer.methods import Grouping


@pytest.fixture
def changed(record):
    """Writes a run that had the overrides `before` up to step 1, and these from then on."""

    def write(name, curve, before, *overrides, is_fork=True):
        was = RunFolder(record(f"../before/{name}", curve[:2], *before)).stage()
        changes = was.ended_by(1, {}, pending=False, forked_from=Path("parent") if is_fork else None)
        folder = record(name, curve, *overrides, info={"changes": changes})
        rows = RunFolder(folder).metrics()
        for row in rows:  # No two steps take the same time, unless one is a copy.
            row["time/step"] += was.config["seed"] if row["step"] <= 1 else sum(name.encode()) / 1000
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    return write


def test_forks_of_one_parent_count_once_and_get_a_narrower_note(changed, tmp_path):
    for seed in range(3):
        changed(f"a{seed}", [0, 0.1, 0.2 + seed / 100], [], f"seed={seed}")
        changed(f"b{seed}", [0, 0.1, 0.8 + seed / 50], [], f"seed={seed}", "loss=gspo")
    summary = rlplug.compare(tmp_path / "runs")
    assert [method["finals"] for method in summary["methods"]] == [{"0": pytest.approx(x)} for x in (0.21, 0.82)]
    assert "forks of one parent count once" in summary["verdicts"][0]
    assert any("step 1, loss=gspo against loss=clipped is higher (+0.61" in note for note in summary["notes"])

    runs, _ = ViewedFolder(tmp_path / "runs").all()
    (panel,) = panels(Grouping().of(runs), ["eval/reward"], {run.name: run.status for run in runs})
    assert [(line["seeds"], line["steps"]) for line in panel["lines"]] == [(1, [0, 1, 2])] * 2
    assert panel["changes"] == [1]


def test_forks_are_paired_by_their_parents_and_differ_from_runs_that_never_changed(changed, record, tmp_path):
    for seed in range(3):
        record(f"parent{seed}", [0, 0.1, seed / 10], f"seed={seed}")
        changed(f"fork{seed}", [0, 0.1, 0.05 + seed / 9.9], [f"seed={seed}"], f"seed={9 - seed}", "loss=gspo")
        record(f"whole{seed}", [0, 0.1, 0.5], f"seed={seed}", "loss=gspo")
    summary = rlplug.compare(tmp_path / "runs")
    _, forks, whole = summary["methods"]
    assert (forks["label"], whole["label"]) == tuple(f"loss=gspo until_step_1.loss={x}" for x in ("clipped", "gspo"))
    assert forks["difference"]["paired"] and forks["difference"]["verdict"] == "higher"
    assert not any("this one checkpoint" in note for note in summary["notes"])


def test_a_changed_evaluation_bars_only_a_summary_of_the_curve(changed, record, tmp_path):
    for seed in range(3):
        same = f"seed={seed}", "eval.temperature=0.5"
        record(f"a{seed}", [0, 0.1, seed / 10], *same)
        changed(f"b{seed}", [0, 0.1, 0.5], [f"seed={seed}", "loss=gspo"], *same, "loss=gspo", is_fork=False)
    assert not rlplug.compare(tmp_path / "runs")["methods"][1]["difference"]["not_comparable"]
    assert "Until step 1" in rlplug.compare(tmp_path / "runs", summary="auc")["verdicts"][0]


def test_a_parents_first_evaluation_does_not_vouch_for_a_forks_generator(changed, record, tmp_path):
    record("a", [0, 0.1, 0.2])
    changed("b", [0, 0.1, 0.5], [], "generator=branching")
    assert "Evaluation uses the generator" in rlplug.compare(tmp_path / "runs")["verdicts"][0]
