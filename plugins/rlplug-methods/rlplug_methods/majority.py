"""`reward=majority`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlplug import Config, Floats, Needs, Reward, RlplugError, Runtime, Turn, component

EVALUATION_FIX = "Set eval.reward, or trainer.eval_every=0."


@dataclass
class Majority(Reward):
    """Test-time RL: the answer that most of a task's completions give is its gold (TTRL, arXiv:2504.16084).

    A completion scores 1 if it gives that answer, and else 0. Evaluation grades against the task's own answer.

    An answer is what is in a box or an answer tag, or else the final number. A tie is broken at random. If the tasks
    have answers, `majority/correct` logs how often the majority is right. If they have none, set `eval.reward` or
    `trainer.eval_every=0`. Groups of one and a greedy baseline are refused, since a lone completion always agrees.
    """

    def needs(self) -> Needs:
        return Needs(group_size=2)  # A lone completion always agrees with itself.

    def check(self, config: Config) -> None:
        if config.needs().greedy:
            raise RlplugError(
                f"{self.config_key} cannot score a greedy baseline, which is sampled alone and so always agrees. "
                "Use an advantage that compares a group, such as grpo."
            )

    def setup(self, runtime: Runtime) -> None:
        self._exact = exact_reward(runtime)

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[float | Floats | None]:
        if runtime.evaluating:  # Agreement does not show that the model is right: a lone sample always agrees.
            if all(turn.task.answer is None for turn in turns):
                raise RlplugError(f"{self.config_key} cannot evaluate tasks without answers. {EVALUATION_FIX}")
            return self._exact.score_batch(turns, runtime)
        turns_by_task = defaultdict(list)
        for turn in turns:
            turns_by_task[turn.task.id].append(turn)

        scores: dict[Turn, float] = {}
        for voters in turns_by_task.values():
            majority = largest_agreement(voters, self._exact)
            scores |= {turn: float(turn in majority) for turn in voters}
            if voters[0].task.answer is not None:
                runtime.log("majority/correct", bool(majority and self._exact.score(majority[0])))
        return [scores[turn] for turn in turns]

    def extracted_answer(self, turn: Turn) -> str | None:
        return stated_answer(turn, self._exact)


def exact_reward(runtime: Runtime) -> Reward:
    """`reward=exact`, to read and compare answers with. As an option, it would ask for tasks with gold answers."""
    exact: Reward = component("reward", "exact")
    exact.setup(runtime)
    return exact


def largest_agreement(turns: Sequence[Turn], exact: Reward) -> list[Turn]:
    """The turns that give the most common answer. Empty if none gives any."""
    # The seeds break a tie at random, whatever the turns' order.
    in_random_order = sorted(turns, key=lambda turn: (turn.seed, turn.text))
    answers = dict.fromkeys(stated_answer(turn, exact) for turn in in_random_order)
    agreements = []
    for answer in answers:
        if answer is not None:
            agreements.append([turn for turn in turns if exact.score(_with_gold(turn, answer))])
    return max(agreements, key=len, default=[])


def stated_answer(turn: Turn, exact: Reward) -> str | None:
    """What is in the completion's box or answer tag, or else its final number."""
    return exact.extracted_answer(_with_gold(turn, "0"))  # The gold only says which kind of answer to look for.


def _with_gold(turn: Turn, answer: str) -> Turn:
    return replace(turn, task=replace(turn.task, answer=answer, alternatives=[]))
