"""A sweep's overrides on their way through a sweeper.

A sweeper keeps only the last override of a key, and writes values anew, so that 3.10 comes back as 3.1. So only its
choices are taken from it, and each job gets the overrides as they were typed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer

from rlplug.config.interpolation import escaped
from rlplug.config.overrides import accumulates, parse
from rlplug.interfaces.errors import RlplugError


@dataclass(frozen=True)
class SweepOverrides:
    lines: list[str]

    @classmethod
    def of(cls, params: Mapping[str, Any], typed: Sequence[Override]) -> "SweepOverrides":
        """From `hydra.sweeper.params`, and the command line, which goes over those."""
        keys = {_key(override) for override in typed}
        from_file = [x for x in parse([f"{key}={value}" for key, value in params.items()]) if _key(x) not in keys]
        every = [*from_file, *(override for override in typed if not override.is_hydra_override())]
        latest = {override.get_key_element(): override for override in every}
        # As in Hydra, a key's last override takes the place of its first.
        first = {override.get_key_element(): override for override in reversed(every)}
        kept = [x if accumulates(x) else latest[x.get_key_element()] for x in every if _is_kept(x, first)]
        swept = [override.get_key_element() for override in kept if override.is_sweep_override()]
        for key in (key for key in swept if swept.count(key) > 1):
            raise RlplugError(f"A sweep varies {key} once. List each combination, as in '{key}=[a,c],[b,c]'.")
        return cls([str(override.input_line) for override in kept])

    def for_sweeper(self) -> list[str]:
        overrides = parse(self.lines)
        swept = {override.get_key_element() for override in overrides if override.is_sweep_override()}
        kept = (x for x in overrides if x.is_sweep_override() or x.get_key_element() not in swept)
        return [escaped(override.input_line) for override in kept]

    def job(self, proposed: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The overrides of the job that a sweeper has proposed, and its swept values as Hydra writes them."""
        own, hydras = parse(self.lines), OverridesParser.create().parse_overrides(list(proposed))
        chosen = {override.get_key_element(): override for override in hydras if not override.is_hydra_override()}
        keys = {override.get_key_element() for override in own}
        swept = [str(override.input_line) for key, override in chosen.items() if key not in keys]
        lines = list(swept)
        for override in own:
            if override.is_sweep_override():
                choice = chosen[override.get_key_element()]
                swept.append(_as_typed(override).get(choice.get_value_element_as_str(), str(choice.input_line)))
            lines.append(swept[-1] if override.is_sweep_override() else str(override.input_line))
        values = OverridesParser.create().parse_overrides(swept)
        return lines, {_key(override): override.get_value_element_as_str() for override in values}

    def samples(self, loader: ConfigLoader) -> list[list[str]]:
        """The overrides of enough jobs to try each swept key at each of its choices, or at both its ends."""
        choices = [_tried(override, loader) for override in parse(self.lines)]
        places = range(max(map(len, choices), default=1))
        return [[lines[min(place, len(lines) - 1)] for lines in choices] for place in places]


def _key(override: Override) -> str:
    return override.package or override.key_or_group


def _is_kept(override: Override, first: Mapping[str, Override]) -> bool:
    return accumulates(override) or first[override.get_key_element()] is override


def _as_typed(override: Override) -> dict[str, str]:
    """An override for each listed choice, by how a sweeper writes that choice."""
    typed: Any = override.value()
    if not hasattr(typed, "list"):
        return {}
    hydras: Any = OverridesParser.create().parse_override(escaped(override.input_line)).value()
    lines: dict[str, str] = {}
    for ours, theirs in zip(typed.list, hydras.list, strict=True):
        line = f"{override.get_key_element()}={Transformer.str(ours)}"
        if (other := lines.setdefault(Transformer.str(theirs), line)) != line:
            raise RlplugError(f"To a sweeper, {other} and {line} are the same. Drop one, or put both values in quotes.")
    return lines


def _tried(override: Override, loader: ConfigLoader) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    span: Any = override.value()
    override.config_loader = loader  # For glob().
    if listed := _as_typed(override):
        return list(listed.values())
    values = [span.start, span.end] if override.is_interval_sweep() else list(override.sweep_string_iterator())
    if not values:
        raise RlplugError(f"{override.input_line} has no values to sweep.")
    return [f"{override.get_key_element()}={value}" for value in values]
