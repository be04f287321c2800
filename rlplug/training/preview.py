"""Shows what will train: a prompt as the model gets it, and a completion as the rewards read it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rlplug.interfaces.component import blame
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Group, Request, Task, Turn
from rlplug.toolkit.terminal import say
from rlplug.training.progress import question_of

MAX_CHARACTERS = 8000


class Preview:
    """Prompts are taken from what the generator asks to have sampled, since many generators build their own."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._sources_shown: set[str] = set()
        self._completion_shown = False

    def requested(self, source: str, requests: Sequence[Request]) -> None:
        """Shows the first prompt of each task source, which `source` names by its key."""
        if requests and source not in self._sources_shown:
            self._sources_shown.add(source)
            show_prompt(requests[0], source, self._tokenizer)

    def rewarded(self, groups: Sequence[Group], rewards_of: Callable[[Task], Mapping[str, Reward]]) -> None:
        """Shows the first episode that is sampled for training."""
        if groups and not self._completion_shown:
            self._completion_shown = True
            self.requested("task", groups[0].turns)  # A generator may make its turns without the sampler.
            show_episode(groups[0].episodes()[0], rewards_of(groups[0].task), self._tokenizer)


def show_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(note)


def show_prompt(request: Request, source: str, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None:
        ids = request.prompt_ids
        title = f"The prompt of {request.task.id} (from {source}), as the model gets it: {len(ids)} tokens"
        _show_text(title, tokenizer.decode(ids, special=True))


def show_episode(episode: Sequence[Turn], rewards: Mapping[str, Reward], tokenizer: Tokenizer | None) -> None:
    """The last graded turn, and each reward over all the episode's turns."""
    turn = next((turn for turn in reversed(episode) if turn.graded), episode[-1])
    which = f", turn {episode.index(turn) + 1} of {len(episode)}" if len(episode) > 1 else ""
    ending = ", cut off at the limit" if turn.truncated else ""
    what = "completion" if turn.sampled else "given completion"
    title = f"A {what} of {turn.task.id}{which}: {len(turn.ids)} tokens{ending}"
    _show_text(title, tokenizer.decode(turn.ids, special=True) if tokenizer else turn.text)
    if not turn.sampled:
        return
    if question := question_of(turn.task):
        say(f"  question: {question}")
    if answers := turn.task.answers():
        say(f"  gold answer: {' or '.join(f'{answer!r:.200}' for answer in answers[:5])}")
    for name in dict.fromkeys(name for each in episode for name in each.rewards):
        given = [value for each in episode if (value := each.rewards.get(name)) is not None]
        score = f"{sum(float(np.sum(value)) for value in given):.4g}" if given else "no score"
        say(f"  reward {name}: {score}{_reading(rewards[name], turn) if name in rewards else ''}")
    total = Group(turn.task, list(episode)).returns()[0]
    say(f"  total: {'no score' if np.isnan(total) else format(total, '.4g')}")


def _reading(reward: Reward, turn: Turn) -> str:
    weight = f" (weight {reward.weight:g})" if reward.weight != 1 else ""
    if type(reward).extracted_answer is Reward.extracted_answer:
        return weight
    with blame(reward):
        answer = reward.extracted_answer(turn)
    return f"{weight}, found no answer" if answer is None else f"{weight}, extracted the answer {answer!r:.200}"


def _show_text(title: str, text: str) -> None:
    """Between two lines, so that a line break at either end shows."""
    if (excess := len(text) - MAX_CHARACTERS) > 0:
        half = MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess:,} characters are not shown]\n{text[-half:]}"
    say(f"--- {title}", "bold")
    say(text)
    say("---", "bold")
