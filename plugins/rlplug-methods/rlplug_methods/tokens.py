"""An update's tokens end to end, so that a choice among them does not depend on its micro-batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlplug import Floats, Group, Turn


class Tokens:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.turns = [turn for group in groups for turn in group.turns if turn.weight]

    def joined(self, rows: Iterable[Any]) -> Floats:
        return np.concatenate(list(rows), dtype=np.float64)

    def by_turn(self, values: Any) -> dict[Turn, Floats]:
        cuts = np.cumsum([len(turn.ids) for turn in self.turns])[:-1]
        return dict(zip(self.turns, np.split(np.asarray(values, np.float64), cuts), strict=True))
