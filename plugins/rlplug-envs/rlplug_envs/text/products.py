"""The built-in task for tools: products that a small model cannot work out, and a tool that can."""

from dataclasses import dataclass

import numpy as np

from rlplug import Split, Task, TaskSource, option
from rlplug.toolkit import ToolCall


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


class Calculator:
    """The same tool as an environment in TRL's style, which pays for a call that gives the answer."""

    def reset(self, answer: str, **row: object) -> None:
        self.answer, self.found = answer, False

    def multiply(self, a: int, b: int) -> int:
        """Multiplies two numbers."""
        self.found |= str(a * b) == self.answer
        return a * b

    def get_reward(self) -> float:
        return float(self.found)


@dataclass
class Products(TaskSource):
    """Products of two numbers of two digits, for generator=tools: "What is 37 times 48?"."""

    examples: int = option(2, at_least=0, at_most=8)
    """Worked calls before the question. A model that was never trained on tools needs them to find the format."""
    eval_fraction: float = option(0.1, at_least=0, below=1)

    def load(self) -> Split:
        """No pair occurs twice, in either order."""
        rng = np.random.default_rng(self.seed)
        pairs = rng.permuted(rng.permutation([(a, b) for a in range(11, 100) for b in range(11, a)]), axis=1).tolist()
        worked = [
            message
            for a, b in pairs[len(pairs) - self.examples :]
            for message in (
                _question(a, b),
                {"role": "assistant", "content": ToolCall("multiply", {"a": a, "b": b}).text()},
                {"role": "tool", "content": str(a * b)},
                {"role": "assistant", "content": f"It is {a * b}."},
            )
        ]
        tasks = [Task(f"{a}x{b}", [*worked, _question(a, b)], str(a * b)) for a, b in pairs]
        cut = round(len(tasks) * self.eval_fraction)
        return Split(tasks[cut : len(tasks) - self.examples], tasks[:cut], shuffled=True)


def _question(a: int, b: int) -> dict[str, str]:
    return {"role": "user", "content": f"What is {a} times {b}?"}
