import symtable
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from typing import Any, Literal

from rlplug import Config, RlplugError, Runtime, Turn
from rlplug.builtin.rewards.styles import STYLES
from rlplug.builtin.rewards.timed import TIMED_OUT, TimedReward
from rlplug.toolkit import check_target, existing_path, unknown


@dataclass(kw_only=True)
class Python(TimedReward):
    """Your own function, FILE.py:NAME or module:NAME, as written for TRL, verl or OpenRLHF."""

    locations = ("function",)

    function: str | Callable[..., Any]
    style: Literal["trl", "verl", "verl_batch", "openrlhf", "mlx_lm_lora"] = "trl"
    kwargs: dict[str, object] = field(default_factory=dict)
    """Further keyword arguments, like verl's `reward_kwargs`."""

    def target(self) -> str | Callable[..., Any]:
        return self.function

    def check(self, config: Config) -> None:
        """Finds a mistyped file or name without running the file."""
        if callable(self.function):
            return
        key, (source, _, name) = f"{self.config_key}.function", self.function.rpartition(":")
        check_target(self.function, key)
        if source.endswith(".py") and b"import *" not in (code := existing_path(source, key).read_bytes()):
            try:
                names = symtable.symtable(decode_source(code), source, "exec").get_identifiers()
            except (SyntaxError, UnicodeDecodeError) as error:
                raise RlplugError(f"{key}: {error}") from error
            if name not in names:
                raise unknown(f"function in {source}:", name, names)

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[Any]:
        style = STYLES[self.style]
        batches = [turns] if style.batched else [[turn] for turn in turns]
        # Copies, since a function may change what it is given.
        calls = [deepcopy(style.call(batch, runtime)) for batch in batches]
        values = self.call([replace(call, kwargs=call.kwargs | self.kwargs) for call in calls], batches, runtime)
        scores: list[Any] = []
        for batch, value in zip(batches, values, strict=True):
            scores += [None] * len(batch) if value is TIMED_OUT else style.read(value, batch, self.label, runtime)
        return scores

    def called_back(self, callback: str, name: str, value: Any, turns: Sequence[Turn], runtime: Runtime) -> None:
        if callback == "log_metric":
            if not isinstance(value, int | float):
                raise RlplugError(f"The reward '{self.label}' gave log_metric {value!r:.40} as {name}. Give a number.")
            runtime.log(f"reward/{self.label}/{name}", value)
            return
        if len(value) != len(turns):
            raise RlplugError(
                f"The reward '{self.label}' gave log_extra {len(value)} values for {len(turns)} completions."
            )
        for turn, item in zip(turns, value, strict=True):
            turn.info[name] = item
