"""What a run shows of the prompts and rewards that it will train on."""

from dataclasses import dataclass

import pytest
from helpers import Echo, rollouts
from tiny import VOCABULARY

import rlplug
from rlplug import Group, Request, Split, Task
from rlplug.api.dry_run import dry_run


@dataclass
class Noted(rlplug.TaskSource):
    def load(self):
        chats = [[{"role": "user", "content": f"{'1' * size}\n2"}] for size in range(1, 8)]
        tasks = [Task(f"task-{number}", chat, "a") for number, chat in enumerate(chats)]
        return Split(tasks[:5], tasks[5:], notes=["Unused columns: [red]level\x1b[2J."])


class FirstLetter(Echo):
    def extracted_answer(self, turn):
        return f"<{turn.text[:1]}>"


class NeverFinds(Echo):
    def extracted_answer(self, turn):
        return None


@pytest.fixture
def toy(toy):
    return [override for override in toy if not override.startswith("task")]


def settings():
    return {"task": Noted(), "reward": {"first": FirstLetter(weight=2), "never": NeverFinds(), "plain": Echo()}}


def spelled(ids):
    return "".join(VOCABULARY[token] for token in ids)


def assert_shows(turn, shown):
    assert f"\n{spelled(turn['prompt_ids'])}\n---" in shown and f"\n{spelled(turn['ids'])}\n---" in shown
    score = f"{turn['rewards']['plain']:.4g}"
    assert f"reward first: {score} (weight 2), extracted the answer {'<' + turn['text'][:1] + '>'!r}\n" in shown
    assert f"reward never: {score}, found no answer\n  reward plain: {score}\n  total: {turn['reward']:.4g}" in shown


def test_a_run_shows_its_columns_a_prompt_and_a_completion_once(train, capsys):
    first = rollouts(train(**settings()))[0]
    shown = capsys.readouterr().err
    assert_shows(first, shown)
    assert r"Unused columns: [red]level\x1b[2J." in shown and "gold answer: 'a'" in shown
    assert shown.count("The prompt of") == shown.count("A completion of") == 1


def test_the_prompt_is_the_one_that_the_generator_builds(train, toy, capsys):
    class Prefixing(rlplug.Generator):
        def generate(self, tasks, runtime):
            requests = [Request(task, runtime.encode(f"note {task.id}:"), self.sampling) for task in tasks]
            return [Group(request.task, runtime.sample([request] * self.group_size)) for request in requests]

    model = [override for override in toy if not override.startswith("generator")]
    dry_run(rlplug.configure(*model, generator=Prefixing(max_new_tokens=2), **settings()))
    assert "\n<s>note task-" in capsys.readouterr().err


def test_a_dry_run_shows_the_runs_first_rows_and_writes_nothing(train, toy, tmp_path, monkeypatch, capsys):
    class Remote(rlplug.Tracker):
        def setup(self, runtime):
            raise AssertionError("A dry run is not tracked.")

    monkeypatch.chdir(tmp_path)
    sources = settings() | {"task": Noted(max_prompt_tokens=14)}
    for run_dir in (None, tmp_path / "named"):
        dry_run(rlplug.configure(*toy, **sources, tracker=Remote(), run_dir=run_dir))
    assert not any(tmp_path.iterdir())
    shown = capsys.readouterr().err
    assert "train: 5 tasks. Prompt lengths: 9 to 13 tokens, median 11." in shown and "Unused columns" in shown
    assert "eval/held_out: 1 tasks. Prompt lengths: 14 to 14 tokens, median 14. 1 more were too long." in shown
    for turn in rollouts(train("trainer.steps=1", **sources))[:12:4]:
        assert_shows(turn, shown)
