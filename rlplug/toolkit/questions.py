"""What makes two tasks the same question, and on which side of the held-out split a question falls."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from rlplug.interfaces.images import TAG
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.types import Prompt, Task
from rlplug.runs.records import plain

USER_ROLES = ("user",)
SYSTEM_ROLES = ("system", "developer")
HASH_RANGE = 2**63
"""`derive` gives numbers below this."""
INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))
"""For `str.translate`: the soft hyphen, zero-width characters, direction marks and the byte-order mark."""


def question_key(task: Task) -> str:
    """What the user asks in a task, whatever its system prompt, template, case and white space."""
    asked = _texts(task.question or task.prompt, USER_ROLES)
    if not task.prompt and task.completions:  # A plain language-modelling row is all completion.
        asked = _texts(task.completions[0], USER_ROLES)
    return _normalised(asked) or content_key(task)


def prompt_key(task: Task) -> str:
    """Like `question_key`, but with any template, which another data set may have in its own rows."""
    return _normalised(_texts(task.prompt, USER_ROLES)) or question_key(task)


def content_key(task: Task) -> str:
    """All that a task holds but its id. It tells apart tasks that open alike, such as the games of one environment."""
    asked = _texts(task.question or task.prompt, (*SYSTEM_ROLES, *USER_ROLES))
    columns = sorted(task.data.items(), key=lambda item: str(item[0]))
    content = [_normalised(asked), task.answer, columns, task.completions]
    return json.dumps(content, default=plain)


def hold_out(tasks: Sequence[Task], fraction: float, seed: int) -> tuple[list[Task], list[Task]]:
    """Splits into training and held-out tasks. A question's hash decides, so other rows cannot change its side.

    The held-out tasks are in the order of their hashes, so the first of them are a random sample, and a stable one.
    """
    keys = [question_key(task) for task in tasks]
    if len(set(keys)) == 1 and _open_alike(tasks):
        keys = [_key_after_opening(task) for task in tasks]
    train = []
    held_out = []
    for task, key in zip(tasks, keys, strict=True):
        draw = derive(seed, "held out", key) / HASH_RANGE
        if draw < fraction:
            held_out.append((draw, task))
        else:
            train.append(task)
    if not train:  # As can happen to a file of one or two rows. It is there to be trained on.
        return list(tasks), []
    held_out.sort(key=lambda pair: pair[0])
    return train, [task for _, task in held_out]


def _key_after_opening(task: Task) -> str:
    """Tells apart tasks that open alike. A conversation asks its own question later, as after few-shot examples."""
    conversations = [completion for completion in task.completions if not isinstance(completion, str)]
    asked_later = _texts(conversations[0], USER_ROLES) if conversations else []
    return _normalised(asked_later) or content_key(task)


def partition_by_question(tasks: Sequence[Task], others: Sequence[Task]) -> tuple[list[Task], list[Task]]:
    """Returns the tasks that ask one of the questions of `others`, and then the rest."""
    questions = {key for other in others for key in _keys(other)}
    endings = _telling_endings(tasks, others)
    is_shared = []
    indices_by_source = defaultdict(list)
    for index, task in enumerate(tasks):
        is_shared.append(not questions.isdisjoint(_keys(task)) or (bool(endings) and _ending(task) in endings))
        indices_by_source[task.source].append(index)

    for indices in indices_by_source.values():
        if not all(is_shared[index] for index in indices):
            continue
        own_questions = {question_key(tasks[index]) for index in indices}
        alike = [other for other in others if question_key(other) in own_questions]
        if _open_alike([tasks[index] for index in indices]) or _open_alike(alike):
            contents = {content_key(other) for other in alike}
            for index in indices:
                is_shared[index] = content_key(tasks[index]) in contents

    shared = [task for task, found in zip(tasks, is_shared, strict=True) if found]
    rest = [task for task, found in zip(tasks, is_shared, strict=True) if not found]
    return shared, rest


def _keys(task: Task) -> list[str]:
    if task.question is None:
        return [question_key(task)]
    return [question_key(task), prompt_key(task)]


def _open_alike(tasks: Sequence[Task]) -> bool:
    """Whether the tasks' prompts are only openings: different tasks share them, and they do not settle the answer."""
    answers_by_question = defaultdict(set)
    for task in tasks:
        answers_by_question[question_key(task)].add(task.answer)
    if all(map(_is_one_answer, answers_by_question.values())):
        return False
    return len({content_key(task) for task in tasks}) >= 2 * len(answers_by_question)


def _telling_endings(tasks: Sequence[Task], others: Sequence[Task]) -> set[str]:
    """The last user messages of `others` that are questions by themselves, as after few-shot examples.

    Such a message has the same gold answer wherever it occurs. A follow-up, such as "Are you sure?", does not.
    """
    both = [*tasks, *others]
    if all(len(_texts(task.question or task.prompt, USER_ROLES)) < 2 for task in both):
        return set()
    answers_by_ending = defaultdict(set)
    for task in both:
        answers_by_ending[_ending(task)].add(task.answer)
    return {ending for ending in map(_ending, others) if ending and _is_one_answer(answers_by_ending[ending])}


def _ending(task: Task) -> str:
    return _normalised(_texts(task.question or task.prompt, USER_ROLES)[-1:])


def _is_one_answer(answers: set[str | None]) -> bool:
    return len(answers) == 1 and None not in answers


def _texts(prompt: Prompt, roles: Sequence[str]) -> list[str]:
    """A plain prompt, or the text of each message of these roles."""
    if isinstance(prompt, str):
        return [prompt]
    texts = []
    for message in prompt:
        content: object = message.get("content") or ""
        if isinstance(content, list):  # A plugin's task may have its content in parts.
            content = "".join(str(part.get("text", part) if isinstance(part, dict) else part) for part in content)
        if message.get("role") in roles:
            texts.append(str(content))
    return texts


def _normalised(texts: Sequence[str]) -> str:
    """The texts as one, without white space, case, and Unicode's invisible characters and second spellings.

    Its images come first, since one data set has a picture before its question and another has it after.
    """
    text = "".join(texts)
    text = "".join(tag[0] for tag in TAG.finditer(text)) + TAG.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(INVISIBLE)
    return "".join(text.casefold().split())
