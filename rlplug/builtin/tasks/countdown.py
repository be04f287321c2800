import operator
import random
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations_with_replacement, permutations, product

from rlplug import Config, RlplugError, Split, Task, TaskSource, option

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
LARGEST_NUMBER, LARGEST_VALUE = 9, 50
AGAIN = "|"
HELD_OUT_ONE_IN = 8
Question = tuple[tuple[int, ...], int]
"""The numbers in rising order, and the target."""


@dataclass
class Countdown(TaskSource):
    """Reach a target with each number once: "3,4,2>14:" is solved by "3+4=7*2=14", and by "4*3=12+2=14".

    An attempt that misses ends with "|". Another may follow, and the last one counts. So longer working helps.
    """

    suggests = {"reward": "countdown", "generator": {"max_new_tokens": 31}}

    levels: list[int] = field(default_factory=lambda: [3])
    """How many numbers a question has: 2, 3 or 4. Demonstrations draw from this list, so a level may be repeated."""
    demonstrations: int = option(0, at_least=0)
    """For `algorithm=sft`: so many training tasks, each with a solver's working, in place of one for each question."""
    aim: float = option(0.4, at_least=0, at_most=1)
    """The share of that solver's attempts that aim at the target. The others are right steps to any value."""
    retry: float = option(0.2, at_least=0, at_most=1)
    """How often it tries again after a miss, up to three attempts."""

    def check(self, config: Config) -> None:
        if not self.levels or not set(self.levels) <= {2, 3, 4}:
            raise RlplugError(f"{self.config_key}.levels lists how many numbers a question has: 2, 3 or 4.")

    def load(self) -> Split:
        """Which questions are held out depends on no option, so that no run has trained on another's."""
        rng, train, held_out = random.Random(self.seed), defaultdict[int, list[Question]](list), list[Question]()
        for level in dict.fromkeys(self.levels):
            for numbers in combinations_with_replacement(range(1, LARGEST_NUMBER + 1), level):
                for target in (target for target, found in attempts(numbers).items() if len(found) > 1):
                    is_held_out = zlib.crc32(repr(question := (numbers, target)).encode()) % HELD_OUT_ONE_IN == 0
                    (held_out if is_held_out else train[level]).append(question)
        rng.shuffle(held_out)
        evaluation = [self._task(f"held-out-{n}", question, rng) for n, question in enumerate(held_out)]
        asked = [rng.choice(train[rng.choice(self.levels)]) for _ in range(self.demonstrations)]
        asked = asked or [question for questions in train.values() for question in questions]
        return Split([self._task(f"train-{n}", x, rng) for n, x in enumerate(asked)], evaluation, shuffled=True)

    def _task(self, name: str, question: Question, rng: random.Random) -> Task:
        numbers, target = rng.sample(question[0], len(question[0])), question[1]
        return Task(
            name,
            f"{','.join(map(str, numbers))}>{target}:",
            data={"numbers": numbers, "target": target},
            completions=[self._working(question, rng)] if self.demonstrations else [],
            source=f"level-{len(numbers)}" if len(set(self.levels)) > 1 else None,
        )

    def _working(self, question: Question, rng: random.Random) -> str:
        (numbers, target), made = question, []
        while True:
            reached = target if rng.random() < self.aim else rng.choice(list(attempts(numbers)))
            made.append(rng.choice(attempts(numbers)[reached]) + AGAIN * (reached != target))
            if reached == target or len(made) == 3 or rng.random() >= self.retry:
                return "".join(made)


@cache
def attempts(numbers: tuple[int, ...]) -> dict[int, list[str]]:
    """Every right chain of steps, by the value that it reaches."""
    found = defaultdict(list)
    for (value, *others), signs in product(
        dict.fromkeys(permutations(numbers)), product(OPERATIONS, repeat=len(numbers) - 1)
    ):
        text = str(value)
        for sign, other in zip(signs, others, strict=True):
            if not 0 <= (value := OPERATIONS[sign](value, other)) <= LARGEST_VALUE:
                break
            text += f"{sign}{other}={value}"
        else:
            found[value].append(text)
    return dict(found)
