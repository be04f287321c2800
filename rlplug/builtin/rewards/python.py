"""`reward=python`: a user's own reward function. `styles.py` has the calling conventions that it may follow."""

import logging
import symtable
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from typing import Any, Literal

from rlplug import Config, RlplugError, Runtime, Turn, option
from rlplug.builtin.rewards.slow import SlowReward
from rlplug.builtin.rewards.styles import STYLES, add_note, metric_name
from rlplug.toolkit import WorkerPool, check_target, equal_parts, existing_path, name_tasks, unknown

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Python(SlowReward):
    """Your own function, FILE.py:NAME or module:NAME, as written for TRL, verl or OpenRLHF.

    The function may be `async`, and may return lists, arrays or tensors. It gets only the keywords that it names,
    unless it takes `**kwargs`. Its file may use relative imports and process pools. Its metrics are logged under
    `reward/NAME/`, or under `reward/NAME/extra/` if rlplug has one of that name.

    It runs in worker processes, and one that times out is killed. The batch is then scored again in smaller parts, so a
    hang costs only its own score. More than 16 timeouts in a row stop the run. A function object that is passed to
    `rlplug.train` runs in the trainer's process, where a timeout can interrupt it only on the main thread. If it then
    swallows every exception for 10 seconds, the trainer's process ends.
    """

    locations = ("function",)  # A run stores the file's absolute path, and notices when its content changes.

    timeout: float = option(120.0, at_least=0)
    """Seconds for one call. With 0 there is no limit, and no worker process."""
    function: str | Callable[..., Any]
    """FILE.py:NAME or module:NAME of the function, or of a factory or class that makes it."""
    style: Literal["trl", "verl", "verl_batch", "openrlhf", "mlx_lm_lora"] = "trl"
    """The framework that the function was written for.

    `trl` is called once a batch with `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`,
    `log_extra` and a list for each column. `verl` is called once a sample with `data_source`, `solution_str`,
    `ground_truth` and `extra_info`, and returns a number or a dictionary with `score`. `verl_batch` has those names in
    the plural. `openrlhf` gets lists of one query, prompt and label, and returns `rewards`, `scores` and `extra_logs`.
    `mlx_lm_lora` gets `prompts`, `completions`, `answer` and `types`.

    `answer`, `ground_truth` and the label are the row's own cells of those names, or else the task's answer.
    """
    kwargs: dict[str, object] = field(default_factory=dict)
    """Further keyword arguments, like verl's `reward_kwargs`, or the arguments of a factory.

    A factory is a `function` that takes only these arguments, and returns the reward function.
    """
    workers: int = option(1, at_least=1, at_most=1024)
    """Calls at a time. A batch is split among them, so the function must score each completion on its own."""
    retries: int = option(0, at_least=0)
    """Further attempts at a call that raises or times out."""
    wait: float = option(1.0, at_least=0, finite=True)
    """Seconds before the first retry. It doubles for each further one."""
    on_failure: Literal["lowest", "unscored"] = "lowest"
    """If the function times out, whether the completion ranks last in its group or gets no score."""

    @property
    def needs_main_thread(self) -> bool:
        return callable(self.function) or not self.timeout  # It then has no worker process.

    def check(self, config: Config) -> None:
        """Finds a mistyped file or name without running the file."""
        if callable(self.function):
            return
        key = f"{self.config_key}.function"
        check_target(self.function, key)
        source, _, name = self.function.rpartition(":")
        if not source.endswith(".py"):
            return
        code = existing_path(source, key).read_bytes()
        if b"import *" in code:  # The name may come from anywhere.
            return
        try:
            names = symtable.symtable(decode_source(code), source, "exec").get_identifiers()
        except (SyntaxError, UnicodeDecodeError) as error:
            raise RlplugError(f"{key}: {error}") from error
        if name not in names:
            raise unknown(f"function in {source}:", name, names)

    def new_pool(self) -> WorkerPool:
        # A function that takes any of these parameters is a reward function, and not a factory.
        inputs = {"prompts"}
        for style in STYLES.values():
            inputs.update(style.completion_parameters)
        try:
            pool = WorkerPool(
                self.function,
                workers=self.workers,
                timeout=self.timeout,
                retries=self.retries,
                wait=self.wait,
                options=self.kwargs,
                inputs=inputs,
            )
        except RlplugError as error:
            raise RlplugError(f"The reward '{self.label}' cannot load {self.function}: {error}") from error
        if pool.stray_options:
            pool.close()
            raise RlplugError(
                f"{self.config_key}.kwargs.{pool.stray_options[0]} is no parameter of the function, which takes "
                f"{', '.join(pool.parameters)}. Correct its spelling, or remove it."
            )
        return pool

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> Sequence[Any]:
        batch_count = self.workers if STYLES[self.style].batched else len(turns)
        batches = equal_parts(turns, batch_count)
        scores: dict[Turn, Any] = {}
        try:
            while batches:
                batches = self._score(batches, scores, runtime)
        except RlplugError as error:
            hints = self._hints(str(error), turns)
            raise RlplugError("\n".join([str(error), *hints])) from error
        return [scores.get(turn) for turn in turns]

    def _score(
        self, batches: Sequence[Sequence[Turn]], scores: dict[Turn, Any], runtime: Runtime
    ) -> list[Sequence[Turn]]:
        """Adds to `scores`. Returns the batches that timed out, split into smaller ones to try next."""
        style = STYLES[self.style]
        calls = [style.build_call(batch, runtime) for batch in batches]
        outcomes = self.call(calls, batches, runtime)
        smaller_batches = []
        for batch, outcome in zip(batches, outcomes, strict=True):
            if not outcome.timed_out:
                for callback, name, value in outcome.called_back:
                    if callback == "log_metric":
                        self._log_metric(name, value, runtime)
                    else:
                        self._log_extra(name, value, batch)
                batch_scores = style.read(outcome.value, batch, self.label, runtime)
                scores.update(zip(batch, batch_scores, strict=True))
            elif len(batch) > 1:
                logger.warning(
                    "The reward '%s' took over %g s on %s, and is called again on fewer completions at a time.",
                    self.label,
                    self.timeout,
                    name_tasks(batch),
                )
                smaller_batches.extend(self._split(batch))
        return smaller_batches

    def _split(self, batch: Sequence[Turn]) -> list[Sequence[Turn]]:
        """Splits a batch that timed out: into its groups if there is one worker, and otherwise into single turns.

        With one worker the function may compare a group's completions, so a group is split only if it times out alone.
        """
        groups: dict[str, list[Turn]] = {}
        for turn in batch:
            groups.setdefault(turn.task.id, []).append(turn)
        if self.workers == 1 and len(groups) > 1:
            return list(groups.values())
        return [[turn] for turn in batch]

    def _log_metric(self, name: object, value: Any, runtime: Runtime) -> None:
        """TRL's `log_metric(name, value)` callback."""
        if not isinstance(value, int | float):
            raise RlplugError(f"The reward '{self.label}' gave log_metric {value!r:.40} as {name}. Give a number.")
        runtime.log(metric_name(self.label, name), value)

    def _log_extra(self, name: object, values: Any, turns: Sequence[Turn]) -> None:
        """TRL's `log_extra(name, values)` callback, with a value for each completion."""
        if not isinstance(values, Collection) or len(values) != len(turns):
            got = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.40}"
            raise RlplugError(f"The reward '{self.label}' gave log_extra {got} for {len(turns)} completions.")
        for turn, value in zip(turns, values, strict=True):
            add_note(turn, self.label, name, value)

    def _hints(self, message: str, turns: Sequence[Turn]) -> list[str]:
        """Sentences that name the likely causes of a failure, where those lie in the config."""
        if self._pool is None:
            return []
        key = self.config_key
        parameters = set(self._pool.parameters)
        matching_styles = [name for name, style in STYLES.items() if parameters & set(style.completion_parameters)]
        if matching_styles and self.style not in matching_styles:
            return [f"Its parameters are those of another framework. Set {key}.style={matching_styles[0]}."]
        hints = []
        if not matching_styles and ("<function" in message or "required" in message):
            hints.append(f"If it is a factory, it must name its parameters, and {key}.kwargs.NAME=VALUE set them.")
        if "failed on" in message and all(turn.task.answer is None for turn in turns):
            hints.append("It was given no answers. If it needs them, name their column in task.answer_key.")
        return hints
