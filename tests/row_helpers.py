"""What the tests of rows share."""

import json

from rlplug import configure
from rlplug.builtin.tasks.file import File


def save_rows(folder, content, name="rows.jsonl"):
    """`content` is a list of rows, text or bytes. With None, the file is there already."""
    file = folder / name
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def load_rows(folder, content, *overrides, name="rows.jsonl"):
    """Through the command line's options."""
    path = save_rows(folder, content, name)
    return configure("task=file", f"task.path={path}", "task.eval_fraction=0", *overrides).task.load()


def read_rows(folder, content, name="rows.jsonl", **options):
    """The tasks, without composing a config."""
    return File(path=save_rows(folder, content, name), eval_fraction=0, **options).load().train


def user(text):
    return [{"role": "user", "content": text}]


def system(text):
    return [{"role": "system", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]
