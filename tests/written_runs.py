"""Runs that are written through the run folder's API, for the viewer's tests and its benchmark."""

import random
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rlplug import Group, Request, Stop, Task
from rlplug.runs.folder import RunFolder

SPECIAL = ["<eos>", "<think>", "</think>"]
QUESTION = "How many pairs of positive integers (a, b) with a < b < 100 have a + b divisible by 7?"
THOUGHTS = [
    "Let me sort the numbers from 1 to 99 by their remainder when divided by 7.",
    "The remainder {0} occurs {1} times, so it pairs with the remainder {2}.",
    "That gives {1} times {1} pairs, which I add to the total so far.",
    "Wait, I may have counted the multiples of 7 twice.",
    "Since a must be smaller than b, each unordered pair counts once.",
    "Let me check this with a smaller case, say up to {1}.",
    "So the running total is {3}.\n\n",
    "Hmm, that does not match what I had before, so let me redo the class {0}.\n\n",
]


@cache
def tokenizer():
    """Byte-level, with a token for each word of the thoughts. Its reasoning tags are special tokens."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([QUESTION, *THOUGHTS], trainer)
    return inner


def save_tokenizer(folder, inner=None):
    folder.mkdir(parents=True)
    (inner or tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def encode(text):
    return tokenizer().encode(text).ids


def completion(task, text, reward=0.0, parent=None, stop=Stop.END, **fields):
    """A turn as a run would record it. A `reward` that is a dictionary has the named rewards."""
    ids = encode(text + "<eos>" * (stop is Stop.END))
    prompt = task.prompt if isinstance(task.prompt, str) else "\n".join(each["content"] for each in task.prompt)
    prompt_ids = [*parent.prompt_ids, *parent.ids, *encode("next")] if parent else encode(prompt)
    logprobs = -(np.random.default_rng(len(ids)).exponential(size=len(ids)) ** 3) / 8
    turn = Request(task, prompt_ids, parent=parent).reply(ids, logprobs, tokenizer().decode(ids), stop)
    turn.rewards = reward if isinstance(reward, dict) else {} if reward is None else {"exact": reward}
    turn.reward = sum(turn.rewards.values()) if turn.rewards else None
    turn.graded = turn.reward is not None
    turn.advantages = np.full(len(ids), (turn.reward or 0) - 0.5)
    for name, value in fields.items():
        setattr(turn, name, value)
    return turn


def group(task, *texts_and_rewards):
    return Group(task, [completion(task, text, reward) for text, reward in texts_and_rewards])


def long_group(size=16, tokens=8000):
    """Every fifth completion is cut off within its reasoning. The tenth mentions a needle near its end."""
    task = Task("pairs-7", [{"role": "user", "content": QUESTION}], "693")
    turns = []
    for number in range(size):
        rng = random.Random(number)
        numbers = (1, 6), (13, 15), (1, 6), (90, 700)
        thoughts = [rng.choice(THOUGHTS).format(*(rng.randint(*x) for x in numbers)) for _ in range(tokens // 10)]
        reasoning = "<think>\n" + " ".join(thoughts).replace("\n ", "\n")
        answer = rng.choice([693, 693, 679, 707])
        needle = " I could look for the Needle\nin the tests." * (number == 9)
        ending = f"{needle}</think>\n\nCounting the pairs of remainders, there are $\\boxed{{{answer}}}$ such pairs."
        is_cut = number % 5 == 3
        kept = tokens if is_cut else tokens - len(encode(ending)) - 1
        text = tokenizer().decode(encode(reasoning)[:kept], skip_special_tokens=False) + ending * (not is_cut)
        rewards = {"exact": float(answer == 693 and not is_cut), "format": 0.0 if is_cut else 0.25}
        turns.append(completion(task, text, rewards, stop=Stop.LENGTH if is_cut else Stop.END))
    return Group(task, turns)


@cache
def _stored_stage():
    return RunFolder(Path(__file__).with_name("stored") / "format-3/torch-ppo").stage()


def write_run(path, settings=(), rollouts=(), metrics=(), **info):
    """`settings` are by dotted key. `rollouts` are by step, or by an evaluation set's name and a step."""
    config = deepcopy(_stored_stage().config)
    for key, value in dict(settings).items():
        *sections, name = key.split(".")
        section = config
        for each in sections:
            section = section[each]
        section[name] = value
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path)
    stored_info = {key: value for key, value in _stored_stage().info.items() if key != "format"}
    folder.begin(stored_info | {"sources": {}} | info, config, after_step=-1)
    for row in metrics:
        folder.append_metrics(row)
    for place, groups in dict(rollouts).items():
        evaluation, step = place if isinstance(place, tuple) else (None, place)
        folder.write_rollouts(step, groups, evaluation)
    return folder
