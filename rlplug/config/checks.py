"""What is checked in every section of a config, whichever component it belongs to."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import Field
from types import NoneType
from typing import Any

from rlplug.config.values import convert, describe, mentions, option_types
from rlplug.interfaces.bounds import BOUNDS
from rlplug.interfaces.component import holds_rows, options_of, walk
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import flatten, join, within
from rlplug.interfaces.settings import Config

logger = logging.getLogger("rlplug.config")
MOST_IN_A_GROUP, MOST_IN_A_STEP = 100_000, 10_000_000
_LIMIT = re.compile(r"(^|_)(max|min|clip|limit|timeout|threshold|horizon|above|below|pass|tau)(_(?!coef)|$)")
_UPPER = {"min": "max", "minimum": "maximum"}
_WORDS = {"false": "false", "no": "false", "off": "false", "true": "true"}
Mistake = tuple[list[str], str]
"""The keys that are at fault, and the message."""


def check_values(config: Config, stored: Mapping[str, Any]) -> None:
    """Types and ranges, also of components that were made in Python.

    Values that a run has `stored` need not make sense, since the version that began it may have accepted them.
    """
    mistakes: list[Mistake] = []
    for path, section in walk(config):
        for f in options_of(section):
            _check_option(section, f, join(path, f.name))
            mistakes += _infinite(section, f, join(path, f.name))
        mistakes += _out_of_order(section, path)
    was, now = flatten(stored), flatten(describe(config, absolute=False))
    for keys, message in [*mistakes, *_too_large(config)]:
        values = {key: value for key, value in now.items() if within(key, keys)}
        if not values or any(was.get(key) != value for key, value in values.items()):
            raise RlplugError(message)
        logger.warning("The run goes on as it was stored, but a new one would be refused: %s", message)


def warn_of_unused(config: Config) -> None:
    if getattr(config.model, "reference", None) and not config.needs().ref_logprobs:
        logger.warning("Nothing uses model.reference, since no KL penalty is set. Set loss.kl.coef above 0.")


def warn_of_words(config: Config) -> None:
    """Python's `None` is text to YAML, and so is a `false` from the environment where no type says otherwise."""
    for path, section in walk(config):
        cls: type = type(section)
        for f in options_of(section):
            key, value = join(path, f.name), getattr(section, f.name)
            if isinstance(value, str) and value == "None" and mentions(option_types(cls)[f.name], NoneType):
                logger.warning("%s is the text 'None'. For no value, write null.", key)
            elif isinstance(value, dict) and f.name.endswith("kwargs"):
                for name, item in value.items():
                    if isinstance(item, str) and (meant := _WORDS.get(item.lower(), "null" * (item == "None"))):
                        logger.warning(
                            "%s.%s is the text %r, which is not %s. For that, write %s without quotes, or put "
                            "${oc.decode:...} around an interpolation.",
                            *(key, name, item, meant, meant),
                        )


def _check_option(section: Any, option: Field[Any], key: str) -> None:
    cls: type = type(section)
    value, hint = getattr(section, option.name), option_types(cls)[option.name]
    if holds_rows(cls, option) or (value is None and option.default is None):
        return
    convert(value, hint, key)
    for name, holds in BOUNDS.items():
        if name in option.metadata and value is not None and not holds(value, option.metadata[name]):
            raise RlplugError(f"{key} must be {name.replace('_', ' ')} {option.metadata[name]}, not {value}.")


def _infinite(section: Any, option: Field[Any], key: str) -> Iterator[Mistake]:
    """A limit may be infinite, which lifts it. A rate or a coefficient would turn the weights into NaN."""
    cls: type = type(section)
    value, hint = getattr(section, option.name), option_types(cls)[option.name]
    may_be_infinite = _LIMIT.search(option.name) or any(map(math.isinf, _floats(option.default)))
    if mentions(hint, float) and not may_be_infinite and any(map(math.isinf, _floats(value))):
        if _is_built_in(cls, option.name):
            yield [key], f"{key} must be finite."
        else:
            logger.warning("%s is infinite. Make sure that %s allows that.", key, cls.__name__)


def _is_built_in(cls: type, option: str) -> bool:
    owner = next(base for base in cls.__mro__ if option in vars(base).get("__annotations__", {}))
    return owner.__module__.startswith("rlplug.")


def _out_of_order(section: Any, path: str) -> Iterator[Mistake]:
    """Of each pair of options such as `min` and `max`, or `min_words` and `max_words`."""
    values = {f.name: getattr(section, f.name) for f in options_of(section)}
    for lower, low in values.items():
        # A plugin's `drop_above` may rightly lie above its `drop_below`.
        pairs = _UPPER | ({"above": "below"} if _is_built_in(type(section), lower) else {})
        upper = "_".join(pairs.get(word, word) for word in lower.split("_"))
        high = values.get(upper)
        if (
            isinstance(low, int | float)
            and isinstance(high, int | float)
            and low > high
            and not _is_off(section, upper)
        ):
            keys = [join(path, lower), join(path, upper)]
            yield keys, f"Keep {keys[0]} below {keys[1]}: {low} is above {high}."


def _is_off(section: Any, name: str) -> bool:
    """A maximum that is 0 or -1 by default stands for none."""
    default = next(f.default for f in options_of(section) if f.name == name)
    return bool(getattr(section, name) == default and default in (0, -1))


def _too_large(config: Config) -> Iterator[Mistake]:
    """Past these sizes a run fills the memory before its first step ends."""
    sizes = {"generator.group_size": config.generator.group_size, "eval.samples": config.eval.samples}
    for key, size in sizes.items():
        if size > MOST_IN_A_GROUP:
            yield [key], f"{key} asks for {size:,} completions of each prompt. Keep it within {MOST_IN_A_GROUP:,}."
    if (episodes := config.generator.group_size * config.trainer.prompts_per_step) > MOST_IN_A_STEP:
        keys = ["trainer.prompts_per_step", "generator.group_size"]
        yield (
            keys,
            f"{' times '.join(keys)} is {episodes:,} completions in each step. Keep that within {MOST_IN_A_STEP:,}.",
        )


def _floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _floats(item)
