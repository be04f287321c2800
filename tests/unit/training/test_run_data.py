"""Which tasks a run trains and evaluates on."""

import hashlib
import json
import logging
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

import rlplug
from rlplug import Split, Task
from rlplug.interfaces.settings import Eval
from rlplug.toolkit.progress import tracked
from rlplug.training import prompt_lengths
from rlplug.training.data import Data, load_data, prepare_data


@dataclass
class Listed(rlplug.TaskSource):
    split: list = field(default_factory=list)

    def load(self):
        return self.split[0]


def numbered(count):
    return [Task(str(number), f"prompt {number}") for number in range(count)]


def prepared(*overrides, **settings):
    config = rlplug.configure("reward=length", *overrides, **settings)
    return prepare_data(load_data(config), config, tokenizer=None)


def evaluated(evaluation, shuffled=False, seed=0):
    source = Listed(split=[Split([Task("train", "other")], numbered(100), shuffled=shuffled)], seed=seed)
    return [int(task.id) for task in prepared(task=source, eval=evaluation).evaluation["held_out"]]


def test_the_limit_draws_from_all_of_a_sorted_set():
    chosen = evaluated(Eval(limit=40))
    assert len(set(chosen)) == 40 and all(
        10 <= sum(map(is_in, chosen)) <= 30 for is_in in (lambda n: n < 50, lambda n: n % 2)
    )
    assert chosen == evaluated(Eval(limit=40)) != evaluated(Eval(limit=40), seed=1)
    assert set(evaluated(Eval(limit=10))) < set(chosen)
    assert evaluated(Eval(limit=0)) == evaluated(Eval(limit=100)) == list(range(100))
    assert evaluated(Eval(limit=5, subset="first")) == evaluated(Eval(limit=5), shuffled=True) == list(range(5))


@pytest.fixture
def loaded(tmp_path):
    """The data of a run on one file with an evaluation set from another. Two questions are in both."""
    for name, numbers in {"train": range(6), "other": range(4, 9)}.items():
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"q{n},{n}\n" for n in numbers))
    common = "task=file", f"task.path={tmp_path}/train.csv", "task.eval_fraction=0"
    common += "eval.tasks.other=file", f"eval.tasks.other.path={tmp_path}/other.csv"
    return lambda *overrides: prepared(*common, *overrides)


def contents(data):
    return [message["content"] for message in data.evaluation["other"][0].prompt]


def test_a_named_set_is_dressed_like_the_training_tasks_unless_it_says_otherwise(loaded):
    dressed = "task.system=Brief.", "task.template='Q: {}'"
    assert contents(data := loaded(*dressed)) == ["Brief.", "Q: q4"]
    assert "The evaluation set 'other' takes task.system, task.template." in data.notes
    assert contents(loaded(*dressed, "eval.tasks.other.system=Own.")) == ["Own.", "Q: q4"]
    assert contents(loaded(*dressed, "eval.tasks.other.system=''")) == ["Q: q4"]
    assert contents(loaded(*dressed, "eval.inherit=false")) == ["q4"]


def test_a_data_sets_own_system_prompt_yields_only_to_a_chosen_one(loaded):
    def system(*overrides):
        return loaded("eval.tasks.sums=arithmetic", *overrides).evaluation["sums"][0].prompt[0]["content"]

    assert (system(), system("task.system=Mine.")) == ("Answer briefly.", "Mine.")


@pytest.mark.parametrize(
    "override", ["task.system=Mine.", "eval.tasks.other.system=Own.", "eval.tasks.other.chat=false"]
)
def test_overlap_with_training_is_found_however_the_prompts_are_dressed(loaded, override):
    assert [task.answer for task in loaded(override).train] == ["0", "1", "2", "3"]


def test_a_plugins_own_split_loses_its_overlap():
    tasks = numbered(3)
    assert prepared(task=Listed(split=[Split(tasks, [Task("again", "Prompt  2")])])).train == tasks[:2]


def test_the_hash_of_tasks_is_that_which_stored_runs_hold():
    tasks = [Task("é", [{"role": "user", "content": "1\n"}], "2", {"x": 0.1, "y": b"z"}, ["3"]), Task("b", "p")]
    text = "".join(json.dumps([x.id, x.prompt, x.answer, x.alternatives, x.data], default=str) for x in tasks)
    assert Data(tasks, {}).summary()["hashes"]["train"] == hashlib.sha256(text.encode()).hexdigest()[:16]


def rendered_bytes(task, copies=1):
    """The worst tokenizer: a token for each byte."""
    messages = [{"role": "", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    return len("".join(f"<{m['role']}>{str(m['content']) * copies}{m.get('name', '')}" for m in messages).encode())


texts = st.text("ab é字", min_size=1, max_size=30)
parts = st.builds(lambda text: [{"type": "text", "text": text}], texts)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "content": texts | parts}, optional={"name": texts}
)


@settings(max_examples=30)
@given(st.lists(texts | st.lists(messages, min_size=1, max_size=3), min_size=5, max_size=12), st.integers(1, 120))
def test_the_bound_keeps_the_tasks_that_measuring_each_would(prompts, limit):
    tasks = [Task(str(number), prompt) for number, prompt in enumerate(prompts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt_lengths, "ALWAYS_MEASURED", 1)
        kept = prompt_lengths.fitting(tasks, limit, rendered_bytes, True, tokenizer=None)
    assert kept == [task for task in tasks if rendered_bytes(task) <= limit]


@pytest.mark.parametrize(("copies", "plain", "measures_all"), [(1, True, False), (3, True, True), (1, False, True)])
def test_all_are_measured_only_where_the_bound_may_not_hold(copies, plain, measures_all):
    tasks, measured = [Task(str(number), "a" * (1 + number % 50)) for number in range(3000)], []

    def length(task):
        measured.append(task)
        return rendered_bytes(task, copies)

    kept = prompt_lengths.fitting(tasks, 47, length, plain, tokenizer=None)
    assert kept == [task for task in tasks if rendered_bytes(task, copies) <= 47]
    assert (len(measured) >= len(tasks)) == measures_all


def test_a_long_pass_over_tasks_shows_itself(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    assert list(tracked([1, 2], "Counting", quiet=2)) == [1, 2] and not caplog.text
    assert list(tracked([1, 2, 3], "Counting", quiet=2)) == [1, 2, 3] and "Counting: over 2 rows" in caplog.text
    monkeypatch.setattr("rlplug.toolkit.progress.console", Console(stderr=True, force_terminal=True))
    assert list(tracked([1, 2, 3], "Counting", quiet=2)) == [1, 2, 3] and "━" in capsys.readouterr().err
