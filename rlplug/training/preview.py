"""Prints a prompt as the model gets it, and a completion as the rewards read it.

A run shows its first of each through `Preview`, and `rlplug train --dry-run` calls the functions below directly.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlplug.interfaces.component import blame
from rlplug.interfaces.images import images_in_ids
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Group, Request, Task, Turn
from rlplug.toolkit.terminal import say
from rlplug.training.progress import question_of
from rlplug.training.statistics import reward_names

MAX_CHARACTERS = 8000
"""A longer text is shown without its middle."""
EARLIER_TURNS = 3
"""How many of an episode's first turns are shown before its last."""


class Preview:
    """Shows a run's first prompts and first episode as they pass through the runtime.

    It takes prompts from the generator's requests and not from the tasks, since many generators build their own.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._sources_shown: set[str] = set()
        self._completion_shown = False

    def show_first_prompt(self, source: str, requests: Sequence[Request]) -> None:
        """Shows the first prompt of each task source, whose config key is `source`."""
        if requests and source not in self._sources_shown:
            self._sources_shown.add(source)
            show_prompt(requests[0], source, self._tokenizer)

    def show_first_episode(self, groups: Sequence[Group], rewards_of: Callable[[Task], Mapping[str, Reward]]) -> None:
        """Shows the first episode that is generated for training, with its rewards."""
        if groups and not self._completion_shown:
            self._completion_shown = True
            # A generator may build its turns without sampling. Each `Turn` is also the `Request` that it answers.
            self.show_first_prompt("task", groups[0].turns)
            show_episode(groups[0].episodes()[0], rewards_of(groups[0].task), self._tokenizer)


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(note)


def show_prompt(request: Request, source: str, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None:
        ids = request.prompt_ids
        title = f"The prompt of {request.task.id} (from {source}), as the model gets it: {len(ids)} tokens"
        _show_context(title, ids, tokenizer)


def show_episode(episode: Sequence[Turn], rewards: Mapping[str, Reward], tokenizer: Tokenizer | None) -> None:
    """Shows the episode's first turns and the last that rewards score, and each reward's sum over all its turns."""
    graded = [turn for turn in episode if turn.graded]
    turn = graded[-1] if graded else episode[-1]
    for earlier in episode[: min(episode.index(turn), EARLIER_TURNS)]:
        _show_turn(earlier, episode, tokenizer)
    _show_turn(turn, episode, tokenizer)
    if not turn.sampled:
        return

    question = question_of(turn, turn.task)
    if question:
        say(f"  question: {question}")
    answers = [f"{answer!r:.200}" for answer in turn.task.answers()[:5]]
    if answers:
        say(f"  gold answer: {' or '.join(answers)}")
    for name in reward_names(episode):
        scores = [each.rewards.get(name) for each in episode]
        sums = [float(np.sum(score)) for score in scores if score is not None]
        shown = f"{sum(sums):.4g}" if sums else "no score"
        if name in rewards:
            shown += _weight_and_answer(rewards[name], turn)
        say(f"  reward {name}: {shown}")
    total = Group(turn.task, list(episode)).returns()[0]
    say("  total: no score" if np.isnan(total) else f"  total: {total:.4g}")


def _show_turn(turn: Turn, episode: Sequence[Turn], tokenizer: Tokenizer | None) -> None:
    """Shows a completion, after what its prompt adds to the turn before it, such as a tool's result."""
    if tokenizer and turn.parent:
        history = turn.parent.prompt_ids + turn.parent.ids
        if len(turn.prompt_ids) > len(history) and turn.prompt_ids[: len(history)] == history:
            _show_context("The model then gets", turn.prompt_ids[len(history) :], tokenizer)
    kind = "completion" if turn.sampled else "given completion"
    position = f", turn {episode.index(turn) + 1} of {len(episode)}" if len(episode) > 1 else ""
    ending = ", cut off at the limit" if turn.truncated else ""
    text = tokenizer.decode(turn.ids, special=True) if tokenizer else turn.text
    _show_text(f"A {kind} of {turn.task.id}{position}: {len(turn.ids)} tokens{ending}", text)


def _weight_and_answer(reward: Reward, turn: Turn) -> str:
    weight = f" (weight {reward.weight:g})" if reward.weight != 1 else ""
    extracts_answers = type(reward).extracted_answer is not Reward.extracted_answer  # It overrides the method.
    if not extracts_answers:
        return weight
    with blame(reward):
        answer = reward.extracted_answer(turn)
    if answer is None:
        return f"{weight}, found no answer"
    return f"{weight}, extracted the answer {answer!r:.200}"


def _show_context(title: str, ids: list[int], tokenizer: Tokenizer) -> None:
    _show_text(title, tokenizer.decode(ids, special=True))
    for image in images_in_ids(ids):
        say(f"  {image}: {image.width}x{image.height} pixels, {ids.count(image.token)} tokens")


def _show_text(title: str, text: str) -> None:
    """Prints the text between two rules, so that a line break at either end is visible."""
    excess = len(text) - MAX_CHARACTERS
    if excess > 0:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} characters are not shown]\n{text[-half:]}"
    say(f"--- {title}", "bold")
    say(text)
    say("---", "bold")
