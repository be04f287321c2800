"""Rows, tokenizers and episodes. "Bug N" is the list in the plugin's README."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import rollouts, turns_of
from memory_helpers import conversations, network_of, row, small
from rlplug_memory import Conversations, Recall
from rlplug_memory.vocabulary import ANSWER, BOS, QUERY

import rlplug
from rlplug import RlplugError


@pytest.mark.parametrize(
    ("strategy", "modes", "saved"),
    [
        ("single_step", ["standard"], [0]),
        ("multi_step", ["standard"] * 4, [0, 1, 2, 3]),
        ("long_range", ["negative", "standard", "standard", "long_range"], [0, 1, 2, 0]),
    ],
)
def test_strategies(load, tmp_path, strategy, modes, saved):
    rows = conversations(tmp_path / "rows.jsonl", [row(1, follow_ups=5)])
    runtime = load(*rows, f"generator.strategy={strategy}", "generator.follow_ups=4", "generator.group_size=2")
    first, second = runtime.rollout(runtime.tasks)[0].episodes()
    assert not np.array_equal(first[0].context["initial"], second[0].context["initial"])
    given = first[0].context["written"][0]
    assert runtime.decode(given, special=True) == "[BOS][Q]I am é.[A]Hello, 1.[EOS]"
    history = [given, *(turn.prompt_ids + turn.ids for turn in first)]
    assert [turn.context["written"] for turn in first] == [history[: n + 1] for n in range(len(modes))]
    assert [turn.info["mode"] for turn in first] == modes
    assert [turn.info["saved"] for turn in first] == [history[place] for place in saved]
    for turn, asked in zip(first, row(1, 5)["interactions"], strict=False):
        assert runtime.decode(turn.prompt_ids, special=True) == f"[BOS][Q]{asked['query']}[A]"
        assert runtime.decode(turn.info["reference"], special=True) == f"[A]{asked['answer']}[EOS]"
        assert (turn.task.prompt, turn.task.answer) == (asked["query"], asked["answer"])


def test_a_batch_keeps_the_last_ones_memory_or_resets_as_a_whole(load):
    runtime, kept, left = load("generator.reset_probability=0.5"), [], None
    for step in range(1, 13):
        runtime._state.step = step
        groups = runtime.rollout(runtime.draw(3))
        initial = np.stack([group.turns[0].context["initial"] for group in groups])
        if left is not None:
            kept.append(np.array_equal(initial, left))
            assert kept[-1] or np.abs(initial).max() < 0.2
        left = network_of(runtime).memories([group.turns[-1].context for group in groups])
    assert 2 < sum(kept) < 9


@pytest.mark.parametrize("rule", ["redraw", "average"])
def test_kept_memory_meets_another_batch_size(load, rule):
    runtime = load("generator.reset_probability=0", f"generator.on_batch_change={rule}")
    left = network_of(runtime).memories([group.turns[-1].context for group in runtime.rollout(runtime.draw(3))])
    for group in runtime.rollout(runtime.draw(2)):
        assert np.allclose(group.turns[0].context["initial"], left.mean(0)) == (rule == "average")


def test_evaluation_resets_plays_every_follow_up_and_leaves_training_alone(load):
    """Bug 6."""
    runtime = load("generator.reset_probability=0", "task.strategies=[multi_step]")
    left = network_of(runtime).memories([group.turns[-1].context for group in runtime.rollout(runtime.draw(3))])
    runtime._state.begin(evaluating="held_out")
    for group in runtime.rollout(runtime.draw(3)):
        assert len(group.turns) == 3
        assert np.abs(group.turns[0].context["initial"]).max() < 0.2 < np.abs(left).max()
    runtime._state.begin()
    np.testing.assert_array_equal([g.turns[0].context["initial"] for g in runtime.rollout(runtime.draw(3))], left)


def test_a_last_partial_batch_counts_like_the_rest(run):
    """Bugs 5 and 12: seven rows in batches of three, and the ids are integers."""
    result = run("task.eval_episodes=7", "sampler.batch_size=3", "trainer.prompts_per_step=7", "trainer.eval_every=2")
    assert len({turn["group"] for turn in rollouts(result, 1)}) == 7
    turns = [json.loads(line) for line in (result.run_dir / "eval/held_out/step-000002.jsonl").read_text().splitlines()]
    assert len({turn["group"] for turn in turns}) == 7
    assert result.series("eval/turn_reward")[-1] == pytest.approx(np.mean([turn["reward"] for turn in turns]))
    assert {type(token) for turn in turns for token in turn["ids"] + turn["info"]["saved"]} == {int}


@pytest.mark.parametrize("long", ["query", "answer"])
def test_a_row_that_does_not_fit_is_refused(run, tmp_path, long):
    interaction = {"query": "q", "answer": "a"} | {long: "x" * 99}
    rows = conversations(tmp_path / "rows.jsonl", [row(1, 1), row(2, 1) | {"interactions": [interaction]}])
    with pytest.raises(RlplugError, match=r"row-2.*generator\.max_interaction_tokens"):
        run(*rows, "generator.max_interaction_tokens=40", "task.eval_fraction=0", "trainer.steps=0")


def test_a_hugging_face_tokenizer_keeps_clear_of_the_marks(load, model, tmp_path):
    item = {"query": "ab c", "answer": "d"}
    rows = conversations(tmp_path / "rows.jsonl", [item | {"interactions": [item]}])
    runtime = load(*rows, f"model.vocabulary={model()}")
    (turn,) = turns_of(runtime.rollout(runtime.tasks))
    assert [token for token in turn.prompt_ids if token < 4] == [BOS, QUERY, ANSWER]
    assert runtime.decode(turn.prompt_ids) == "ab c"


def test_held_out_facts_are_never_trained_and_every_word_is():
    split = Recall().load()
    train, held_out = (
        {item["answer"] for task in tasks for item in (task.data, *task.data["interactions"])}
        for tasks in (split.train, split.held_out)
    )
    assert (len(train), len(held_out), len(train | held_out)) == (96, 32, 128)
    assert {word for fact in held_out for word in fact.split()} == {word for fact in train for word in fact.split()}
    for task in split.held_out:
        *earlier, last = task.data, *task.data["interactions"]
        assert last["answer"].split()[-1] not in last["query"].split()
        assert any(item["query"] == f"remember {last['answer']}" for item in earlier)


def test_rows_come_from_json_a_table_or_a_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [row(number) | {"topic": "x"} for number in range(1, 5)]
    (tmp_path / "set").mkdir()
    conversations(tmp_path / "set/train.jsonl", rows)
    conversations(tmp_path / "set/test.jsonl", [row(9) | {"topic": "y"}])
    with (tmp_path / "rows.csv").open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(item | {"interactions": json.dumps(item["interactions"])} for item in rows)
    splits = [
        Conversations(path=tmp_path / "set/train.jsonl", eval_path=tmp_path / "set/test.jsonl").load(),
        Conversations(path=tmp_path / "rows.csv", eval_path=tmp_path / "set/test.jsonl").load(),
        Conversations(dataset=str(tmp_path / "set"), eval_split="test").load(),
    ]
    assert splits[0] == splits[1] == splits[2]
    assert [task.data for task in splits[0].train] == [item | {"strategy": None} for item in rows]
    assert len(splits[0].held_out) == 1


def test_a_repeated_conversation_stays_on_one_side(tmp_path):
    conversations(tmp_path / "rows.jsonl", [row(number % 10) for number in range(30)])
    split = Conversations(path=tmp_path / "rows.jsonl", eval_fraction=0.3).load()
    assert len(split.train) + len(split.held_out) == 30 and split.held_out
    assert not {task.prompt for task in split.train} & {task.prompt for task in split.held_out}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"interactions": []}, (), "line 2: 'interactions' must list at least one"),
        ({"interactions": "[{"}, (), "line 2: 'interactions' is not valid JSON"),
        ({"interactions": [{"query": "?"}]}, (), "line 2, interaction 1: 'answer' is missing"),
        ({"query": 3}, (), "line 2: 'query' is 3"),
        ({"strategy": "long"}, (), "line 2: 'strategy' is 'long'"),
        (row(2, 1), ("generator.strategy=long_range",), "row-2 has one follow-up to play, but long_range needs two"),
        ({}, ("model.vocabulary=recall",), "no word 'And'"),
    ],
)
def test_bad_rows_are_named(run, tmp_path, change, options, message):
    with pytest.raises(RlplugError, match=message):
        run(*conversations(tmp_path / "rows.jsonl", [row(1), row(2) | change]), "task.eval_fraction=0", *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("backend=mlx", "runs only with backend=torch"),
        ("backend.precision=bf16", "float32"),
        ("generator=sample", "Use generator=memory"),
        ("model.heads=3", "multiple of twice"),
        ("model.weights=.", "not a reactive model"),
        ("generator.stop=[x]", "Remove generator.stop"),
        ("generator.max_new_tokens=253", "No query fits"),
        ("trainer.prompts_per_step=1", "Raise trainer.prompts_per_step"),
        ("task=conversations", "task.path"),
        ("task.gap=8", "below task.keys"),
        ("generator.stages.a.patience=2", "Set trainer.eval_every"),
        ("generator.stages.a.follow_ups=1 generator.stages.b.steps=1", "'a' never ends"),
        ("generator.stages.a.follow_ups=9 generator.follow_ups=8", "exceeds generator.follow_ups"),
    ],
)
def test_impossible_settings_are_refused_before_loading(options, message):
    with pytest.raises(RlplugError, match=message):
        rlplug.configure(*small(*options.split()))


def test_loading_the_plugin_does_not_import_torch():
    code = "import sys, rlplug; rlplug.configure('experiment=memory'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
