"""`task=colors`: generated pictures with questions that only looking can answer. They need no download."""

from dataclasses import dataclass

import numpy as np

from rlplug import Image, Message, Split, Task, TaskSource, option

COLORS = ("red", "green", "blue", "yellow")
SIDE = 256
QUESTION = "Which of the colors {}, {}, {} and {} is missing from the picture? Answer with one word."


@dataclass
class Colors(TaskSource):
    """A picture has discs in three of four colours, and the model names the fourth. Chance is 25%."""

    # The defaults that this choice gives to other parts of the config.
    suggests = {"generator": {"max_new_tokens": 4}, "reward": {"exact": {"ignore_case": True}}}

    pictures: int = option(24, at_least=1)
    """How many pictures train. Each has four questions, which list the colours in different orders."""
    held_out: int = option(48, at_least=0)
    """How many other pictures are held out, each with one question."""
    shuffle_pictures: bool = False
    """A control: shuffles the pictures among the questions. A model that looks at them then falls to chance."""

    def load(self) -> Split:
        train = self._tasks("train", self.pictures, questions=4)
        held_out = self._tasks("held-out", self.held_out, questions=1)
        return Split(train, held_out, shuffled=True)

    def _tasks(self, name: str, count: int, questions: int) -> list[Task]:
        rng = np.random.default_rng([self.seed, *name.encode()])
        missing = [COLORS[number % len(COLORS)] for number in range(count)]
        pictures = [_draw([color for color in COLORS if color != absent], rng) for absent in missing]
        shuffled = rng.permutation(count)
        tasks = []
        for number, answer in enumerate(missing):
            picture = pictures[shuffled[number] if self.shuffle_pictures else number]
            order = rng.permutation(COLORS)
            for turn in range(questions):
                question = Message(role="user", content=f"{picture}{QUESTION.format(*np.roll(order, turn))}")
                tasks.append(Task(f"{name}-{number}-{turn}", [question], answer))
        return tasks


def _draw(colors: list[str], rng: np.random.Generator) -> Image:
    """Each disc has a quarter of the picture to itself, with a random size and place."""
    import PIL.Image
    import PIL.ImageDraw

    picture = PIL.Image.new("RGB", (SIDE, SIDE), "white")
    for color, quarter in zip(colors, rng.permutation(4).tolist(), strict=False):
        radius = int(rng.integers(25, 46))
        x = SIDE // 4 + SIDE // 2 * (quarter % 2) + int(rng.integers(-15, 16))
        y = SIDE // 4 + SIDE // 2 * (quarter // 2) + int(rng.integers(-15, 16))
        PIL.ImageDraw.Draw(picture).ellipse([x - radius, y - radius, x + radius, y + radius], fill=color)
    return Image.of(picture)
