"""All that touches reasoning-gym. It runs in a worker or in the sandbox, with PYTHONHASHSEED=0.

Some data sets' questions follow the hash seed, and JSON changes some entries' scores. So a task holds only where its
entry is from, and the entry is made again in order to score it.
"""

import json
import random
import re
import signal
import sys
from contextlib import redirect_stdout
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

BLOCK = 1000
"""Some data sets make all their items at once, by their size. So each holds so many, whatever the run's size."""
_NAN = re.compile(r"(?<![a-z])nan[ij]?(?![a-z])")


@cache
def _data_set(name: str, seed: int, options: str, block: int) -> Any:
    import reasoning_gym

    _seed_globals(seed + block * BLOCK)
    return reasoning_gym.create_dataset(name, seed=seed + block * BLOCK, size=BLOCK, **json.loads(options))


@lru_cache(maxsize=50_000)
def _entry(name: str, seed: int, options: str, index: int) -> Any:
    items = _data_set(name, seed, options, index // BLOCK)
    _seed_globals(seed + index)
    return items[index % BLOCK]


def _seed_globals(seed: int) -> None:
    """Some data sets draw from the global generators."""
    import numpy

    for generator in (random, numpy.random):
        generator.seed(seed % 2**32)


class Library:
    def names(self) -> list[str]:
        from reasoning_gym.factory import DATASETS

        return sorted(DATASETS.keys() - {"composite"})

    def entries(self, name: str, seed: int, options: str, indices: range) -> list[tuple[str, str | None]]:
        """Each one's question and answer."""
        found = (_entry(name, seed, options, index) for index in indices)
        return [(entry["question"], None if entry["answer"] is None else str(entry["answer"])) for entry in found]

    def prepare(self, name: str, seed: int, options: str, index: int) -> None:
        _entry(name, seed, options, index)

    def score(self, name: str, seed: int, options: str, index: int, answer: str) -> tuple[float, str | None]:
        """Also why the scorer could not read the answer, which is then wrong."""
        entry = _entry(name, seed, options, index)
        try:
            score = float(_data_set(name, seed, options, index // BLOCK).score_answer(answer, entry))
        except Exception as error:
            return 0.0, f"{type(error).__name__}: {error!s:.100}"
        return 0.0 if score >= 1 and _is_overpaid(name, answer.lower(), str(entry["answer"]).lower()) else score, None


def _is_overpaid(name: str, answer: str, right: str) -> bool:
    """Whether an answer is wrong although its scorer gives it full marks. A policy would learn to give those."""
    if _NAN.search(answer) and not _NAN.search(right):  # No difference from NaN exceeds a tolerance.
        return True
    if name in ("game_of_life_halting", "letter_jumble", "spell_backward"):  # They accept any text, or any ending.
        return answer.split() != right.split()
    if name == "coin_flip":  # It accepts any prefix of the number, such as 0. The tolerance is its own.
        value = Fraction(answer.replace(",", ""))
        return value <= 0 or abs(value - Fraction(right)) > 1e-4
    if name == "gsm_symbolic":  # It overlooks a minus sign.
        return bool(re.match(r"\D*-\d", answer)) != right.startswith("-")
    return False


def score_in_turn(seconds: float) -> None:
    """In the sandbox: prints `null` before each job on the input, and then its result. The alarm ends the process."""
    library, out = Library(), sys.stdout
    for *origin, answer in json.load(sys.stdin):
        with redirect_stdout(sys.stderr):
            library.prepare(*origin)
            print("null", file=out, flush=True)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            result = library.score(*origin, answer)  # type: ignore[call-arg]
            signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(result), file=out, flush=True)
