"""Tools and environments that show pictures."""

from PIL import Image

from rlplug.toolkit import images_in


def paint(red):
    return Image.new("RGB", (16, 16), (red, 0, 0))


def look(form: str):
    """Takes a picture."""
    return {
        "alone": paint(1),
        "parts": [{"type": "text", "text": "x" * 50}, {"type": "image", "image": paint(2)}],
        "nested": {"found": paint(3)},
        "named": [{"type": "image", "title": "a cat"}],
    }[form]


class Mirror:
    """Opens with the task's picture, one shade redder, and answers each reply with another."""

    def reset(self, task, seed):
        (given,) = images_in(task.prompt)
        self.red = given.open().getpixel((0, 0))[0] + 1
        return [{"role": "user", "content": ["see", paint(self.red)]}]

    def step(self, reply):
        self.red += 1
        return paint(self.red), float(len(reply)), False


class Camera:
    """As TRL's environments are: it gets the row's picture, and its methods are tools."""

    def reset(self, image, **row):
        return [{"type": "text", "text": "b"}, {"type": "image", "image": paint(image.getpixel((0, 0))[0] + 1)}]

    def wait(self):
        """Does nothing."""

    def get_reward(self):
        return 1.0
