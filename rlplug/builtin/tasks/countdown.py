"""`task=countdown`: a generated arithmetic puzzle that a tiny model can learn. `reward=countdown` scores it."""

import operator
import random
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, combinations_with_replacement, permutations, product

from rlplug import Config, RlplugError, Split, Task, TaskSource, option

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
LARGEST_NUMBER = 9
LARGEST_RESULT = 50
RETRY_MARK = "|"
"""Ends an attempt that missed the target."""
MAX_ATTEMPTS = 3
HELD_OUT_ONE_IN = 8
"""One question in so many is held out for evaluation."""
Question = tuple[tuple[int, ...], int]
"""The numbers in ascending order, and the target."""


@dataclass
class Countdown(TaskSource):
    """Reach a target with each number once: "3,4,2>14:" is solved by "3+4=7*2=14", and by "4*3=12+2=14".

    An attempt that misses ends with "|". Another may follow, and the last one counts. So longer reasoning helps.
    """

    # The defaults that this choice gives to other parts of the config.
    suggests = {"reward": "countdown", "generator": {"max_new_tokens": 31}}

    levels: list[int] = field(default_factory=lambda: [3])
    """How many numbers a question has: 2, 3 or 4. Demonstrations draw from this list, so a level may be repeated."""
    demonstrations: int = option(0, at_least=0)
    """For `algorithm=sft`: train on this many random questions, each with a scripted solver's steps to imitate."""
    aim: float = option(0.4, at_least=0, at_most=1)
    """The share of the solver's attempts that aim at the target. The others are valid steps to a random result."""
    retry: float = option(0.2, at_least=0, at_most=1)
    """The probability that the solver tries again after a miss, up to three attempts."""

    def check(self, config: Config) -> None:
        if not self.levels or not set(self.levels) <= {2, 3, 4}:
            raise RlplugError(f"{self.config_key}.levels lists how many numbers a question has: 2, 3 or 4.")

    def load(self) -> Split:
        train_by_level: dict[int, list[Question]] = defaultdict(list)
        held_out: list[Question] = []
        for level in dict.fromkeys(self.levels):
            for question in _questions(level):
                if _is_held_out(question):
                    held_out.append(question)
                else:
                    train_by_level[level].append(question)

        rng = random.Random(self.seed)
        rng.shuffle(held_out)
        held_out_tasks = [self._task(f"held-out-{index}", question, rng) for index, question in enumerate(held_out)]
        if self.demonstrations:
            train = []
            for _ in range(self.demonstrations):
                level = rng.choice(self.levels)
                train.append(rng.choice(train_by_level[level]))
        else:
            train = list(chain.from_iterable(train_by_level.values()))
        train_tasks = [self._task(f"train-{index}", question, rng) for index, question in enumerate(train)]
        return Split(train_tasks, held_out_tasks, shuffled=True)

    def _task(self, task_id: str, question: Question, rng: random.Random) -> Task:
        sorted_numbers, target = question
        numbers = rng.sample(sorted_numbers, len(sorted_numbers))
        return Task(
            task_id,
            f"{','.join(map(str, numbers))}>{target}:",
            data={"numbers": numbers, "target": target},
            completions=[self._demonstration(question, rng)] if self.demonstrations else [],
            source=f"level-{len(numbers)}" if len(set(self.levels)) > 1 else None,
        )

    def _demonstration(self, question: Question, rng: random.Random) -> str:
        numbers, target = question
        attempts = attempts_by_result(numbers)
        working = ""
        for count in range(1, MAX_ATTEMPTS + 1):
            result = target if rng.random() < self.aim else rng.choice(list(attempts))
            working += rng.choice(attempts[result])
            if result == target:
                break
            working += RETRY_MARK
            if count == MAX_ATTEMPTS or rng.random() >= self.retry:
                break
        return working


@cache
def attempts_by_result(numbers: tuple[int, ...]) -> dict[int, list[str]]:
    """Every valid chain of steps that uses each number once, such as "3+4=7*2=14", by its result."""
    attempts = defaultdict(list)
    distinct_orders = dict.fromkeys(permutations(numbers))
    for first, *others in distinct_orders:
        for signs in product(OPERATIONS, repeat=len(others)):
            result = first
            text = str(first)
            for sign, other in zip(signs, others, strict=True):
                result = OPERATIONS[sign](result, other)
                if not 0 <= result <= LARGEST_RESULT:
                    break
                text += f"{sign}{other}={result}"
            else:  # Every step stayed within range.
                attempts[result].append(text)
    return dict(attempts)


def _questions(level: int) -> list[Question]:
    """All questions with `level` numbers that have more than one solution."""
    questions = []
    for numbers in combinations_with_replacement(range(1, LARGEST_NUMBER + 1), level):
        for target, solutions in attempts_by_result(numbers).items():
            if len(solutions) > 1:
                questions.append((numbers, target))
    return questions


def _is_held_out(question: Question) -> bool:
    """Decides by a hash and not by a seed, so that no run trains on a question that another run is evaluated on."""
    return zlib.crc32(repr(question).encode()) % HELD_OUT_ONE_IN == 0
