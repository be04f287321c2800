"""Components' state: the copy that each step takes, and its files."""

import json

import numpy as np
import pytest
from helpers import forest
from safetensors.numpy import load_file

from rlplug.runs.component_state import read_state, snapshot, write_state

ARRAYS = {
    "floats": np.arange(6, dtype=np.float32).reshape(2, 3) / 7,
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "strided": np.arange(9, dtype=np.uint64)[::2],
    "broadcast": np.broadcast_to(np.float16(0.1), (2, 2)),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 2), np.int8),
    "flags": np.array([True, False]),
    "not finite": np.array([np.nan, -np.inf]),
}


def fields_of(group):
    return [vars(turn) | {"parent": turn.parent and group.turns.index(turn.parent)} for turn in group.turns]


def test_state_comes_back_exactly_and_its_arrays_are_in_safetensors(tmp_path):
    write_state(
        tmp_path, snapshot(ARRAYS | {"words": np.array(["a", "bc"]), "counts": {(3, "x"): (1, [2.5])}}), tmp_path
    )
    restored = read_state(tmp_path)
    assert restored["counts"] == {(3, "x"): (1, [2.5])} and restored["words"].tolist() == ["a", "bc"]
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(restored[name], array, strict=True)
        restored[name][...] = 0  # A component may update its arrays in place.
    assert len(load_file(tmp_path / "state.safetensors")) == len(ARRAYS)
    assert "values" not in json.loads((tmp_path / "state.json").read_text())["floats"]


def test_groups_keep_their_shape_and_all_their_fields(tmp_path):
    group, greedy, *_ = forest()
    group.greedy, group.turns[0].context = greedy, {"memory": ARRAYS["floats"]}
    write_state(tmp_path, snapshot({"buffer": [(1, group)]}), tmp_path)
    ((_, restored),) = read_state(tmp_path)["buffer"]
    np.testing.assert_equal(fields_of(restored), fields_of(group))
    np.testing.assert_equal(fields_of(restored.greedy), fields_of(greedy))


def test_a_snapshot_is_safe_from_all_that_a_step_may_change():
    state = {"groups": [forest()[0]], "counts": {"a": [np.zeros(2)]}}
    copied = snapshot(state)
    state["counts"]["a"][0] += 1
    for turn in state["groups"][0].turns:
        turn.ids.append(1)
        turn.prompt_ids.append(1)
        turn.advantages += 1
        turn.sampler_logprobs += 1
        turn.info["note"], turn.rewards["other"], turn.weight = 1, 1, 0
    state["groups"].pop().turns.pop()
    np.testing.assert_equal(fields_of(copied["groups"][0]), fields_of(forest()[0]))
    assert not copied["counts"]["a"][0].any()


def test_what_cannot_be_written_is_refused_when_it_is_copied():
    with pytest.raises(TypeError, match="cannot hold a set"):
        snapshot({"seen": [{1}]})
