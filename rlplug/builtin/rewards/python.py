import symtable
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import decode_source
from types import SimpleNamespace
from typing import Any, Literal

from rlplug import Config, RlplugError, Runtime, Turn, existing_path, name_tasks, unknown
from rlplug.builtin.rewards.calls import Call
from rlplug.builtin.rewards.timed import TimedReward


@dataclass(kw_only=True)
class Python(TimedReward):
    """Your own function, FILE.py:NAME or module:NAME, as written for TRL."""

    function: str | Callable[..., Any]
    style: Literal["trl"] = "trl"

    def target(self) -> str | Callable[..., Any]:
        return self.function

    def check(self, config: Config) -> None:
        """Finds a mistyped file or name without running the file."""
        if callable(self.function):
            return
        key, (source, _, name) = f"{self.config_key}.function", self.function.rpartition(":")
        if not source or not name.isidentifier():
            raise RlplugError(f"{key} must be FILE.py:NAME or module:NAME, not '{self.function}'.")
        if source.endswith(".py") and b"import *" not in (code := existing_path(source, key).read_bytes()):
            try:
                names = symtable.symtable(decode_source(code), source, "exec").get_identifiers()
            except (SyntaxError, UnicodeDecodeError) as error:
                raise RlplugError(f"{key}: {error}") from error
            if name not in names:
                raise unknown(f"function in {source}:", name, names)

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[float | None]:
        (scores,) = self.call([_trl_call(turns, runtime)], [turns], runtime)
        if scores is None and not self._unscored_in_a_row:
            raise RlplugError(
                f"The reward '{self.label}' returned None on {name_tasks(turns)}. Return a list of scores."
            )
        return [None] * len(turns) if scores is None else scores

    def called_back(self, callback: str, name: str, value: Any, turns: Sequence[Turn], runtime: Runtime) -> None:
        if callback == "log_metric":
            runtime.log(f"reward/{self.label}/{name}", value)
            return
        if len(value) != len(turns):
            raise RlplugError(
                f"The reward '{self.label}' gave log_extra {len(value)} values for {len(turns)} completions."
            )
        for turn, item in zip(turns, value, strict=True):
            turn.info[name] = item


def _trl_call(turns: Sequence[Turn], runtime: Runtime) -> Call:
    rows = [{"answer": turn.task.answer} | turn.task.data for turn in turns]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    arguments = {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": [turn.task.prompt for turn in turns],
        "completions": [
            turn.text if isinstance(turn.task.prompt, str) else [{"role": "assistant", "content": turn.text}]
            for turn in turns
        ],
        "completion_ids": [turn.ids for turn in turns],
        "trainer_state": SimpleNamespace(
            global_step=runtime.step - (not runtime.evaluating), max_steps=runtime.config.trainer.steps
        ),
    }
    # A copy, since a function may change what it is given.
    return Call(kwargs=deepcopy(arguments), callbacks=("log_metric", "log_extra"))
