"""The bases of rewards that read a completion's text, and of those that compare its answer with the task's."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlplug import Floats, Needs, Request, Reward, Runtime, Stop, Task, Turn
from rlplug.builtin.answers import golds
from rlplug.toolkit import CompletionReader

logger = logging.getLogger(__name__)
SAMPLE_SIZE = 32
LONGEST_ANSWER = 30
"""In words. A longer one is taken for a worked solution."""


class TextReward(Reward):
    reader = CompletionReader()

    def setup(self, runtime: Runtime) -> None:
        super().setup(runtime)
        self.reader = CompletionReader(runtime.tokenizer)


class AnswerReward(TextReward, ABC):
    def needs(self) -> Needs:
        return Needs(answers=True)

    def setup(self, runtime: Runtime) -> None:
        super().setup(runtime)
        if not (self.config_key.startswith("eval.") and runtime.config.eval.tasks):  # Those have other answers.
            self._try_on_answers(self._tasks_met(runtime))

    @abstractmethod
    def objection(self, turn: Turn) -> str | None:
        """Why it cannot be relied on to give 1 to this turn, which says its task's answer. None if it can."""

    def record(self, turns: Sequence[Turn], scores: Sequence[float | Floats | None]) -> None:
        """Tells pass@k which answers are right. Where verifiers may yet overrule a right one, the total decides."""
        for turn, score in zip(turns, scores, strict=True):
            if score is not None and not ((right := bool(np.sum(score) >= 1)) and self.verifiers):
                record_correct(turn, right)

    def _tasks_met(self, runtime: Runtime) -> Sequence[Task]:
        """In a mixture, only those of the sources that it scores."""
        if not self.config_key.startswith(("reward.", "task.")):
            return runtime.tasks
        samples = {task.source: task for task in runtime.tasks}
        keys = {name: tuple(f"{x.config_key}." for x in runtime.rewards_of(t).values()) for name, t in samples.items()}
        met = {name for name in samples if f"{self.config_key}.".startswith(keys[name])}
        return runtime.tasks if len(met) == len(samples) else [task for task in runtime.tasks if task.source in met]

    def _try_on_answers(self, tasks: Sequence[Task]) -> None:
        """Warns of tasks, in an evenly spaced sample, on which a right completion would get no reward."""
        places = np.linspace(0, len(tasks) - 1, min(len(tasks), SAMPLE_SIZE)).round().astype(int).tolist()
        sample = [tasks[place] for place in places if tasks[place].answer is not None]
        found = [(task, why) for task in sample if (why := self._trouble_with(task))]
        if found:
            logger.warning(
                "The reward '%s' may never give 1 on %d of %d sampled tasks. "
                "Check task.answer_key, or choose another reward.%s",
                self.label,
                len(found),
                len(sample),
                "".join(f"\n  task {task.id}, whose answer is {task.answer!r:.60}: {why}" for task, why in found[:3]),
            )

    def _trouble_with(self, task: Task) -> str | None:
        gold = golds(task)[0].text
        if len(re.findall(r"(?<!\\)\b[^\W\d]{2,}\b", gold)) > LONGEST_ANSWER or re.match(r'\{\s*"[^"]*"\s*:', gold):
            return "only a completion that repeats all of it would score"
        objection = None
        for text in (f"The answer is \\boxed{{{gold}}}.", str(task.answer)):
            turn = Request(replace(task, prompt=""), []).reply([], [], text, Stop.END)
            if (objection := self.objection(turn)) is None:
                break
        return objection


def record_correct(turn: Turn, right: bool) -> None:
    """Among rewards that compare answers, one that finds it right suffices. Any other's verdict stands."""
    if turn.correct is None or turn.correct_by_answer:
        turn.correct, turn.correct_by_answer = right or bool(turn.correct), True
