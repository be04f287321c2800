"""What the built-in trackers share: the config, the earlier steps and the sample completions that each reports."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rlplug import Config, Group, Image, RlplugError, Runtime, Tracker, hookimpl, option
from rlplug.toolkit import mask_secrets

STEPS_BETWEEN_SAMPLES = 10
"""Training completions are reported this often, and also at each evaluation and at the last step."""
Metrics = Mapping[str, float]


class Sample(NamedTuple):
    """One turn, as a row in a table of completions."""

    step: int
    set: str
    task: str
    role: str
    prompt: str
    completion: str
    reward: float | None
    images: Sequence[Image] = ()
    """Those in the prompt, whose text has their tags."""

    def cells(self) -> list[Any]:
        """The values of the `COLUMNS`."""
        return [getattr(self, name) for name in COLUMNS]


COLUMNS = [name for name in Sample._fields if name != "images"]


@dataclass
class BuiltInTracker(Tracker, ABC):
    completions: int = option(8, at_least=0)
    """How many episodes of training, and of each evaluation set, are shown."""
    _evaluated: list[Sample] = field(default_factory=list, init=False, repr=False)
    """The samples of this step's evaluation, until the step is reported."""

    @abstractmethod
    def report(self, metrics: Metrics, samples: Sequence[Sample]) -> None:
        """Sends one step, whose secrets are masked."""

    def check(self, config: Config) -> None:
        if sum(type(part) is type(self) for part in config.parts().values()) > 1:
            raise RlplugError(f"Two {type(self).__name__} trackers would share their files in the run. Keep one.")

    @hookimpl
    def rlplug_evaluation(self, runtime: Runtime, name: str, groups: Sequence[Group]) -> None:
        self._evaluated += self._samples(runtime, name, groups)

    @hookimpl
    def rlplug_step_end(self, runtime: Runtime, metrics: Metrics, groups: Sequence[Group]) -> None:
        samples = self._evaluated
        self._evaluated = []
        if samples or runtime.step % STEPS_BETWEEN_SAMPLES == 0 or runtime.step == runtime.config.trainer.steps:
            samples += self._samples(runtime, "train", groups)
        self.report(mask_secrets(dict(metrics)), samples)

    def _samples(self, runtime: Runtime, name: str, groups: Sequence[Group]) -> list[Sample]:
        """Each turn in the first episode of each of the first groups."""
        samples = []
        for group in groups[: self.completions]:
            for turn in group.episodes()[0]:
                prompt = runtime.decode(turn.prompt_ids) if runtime.tokenizer else ""
                texts = [name, str(turn.task.id), turn.role, prompt, turn.text]
                set_name, task, role, prompt, completion = map(_encodable, mask_secrets(texts))
                reward = None if turn.reward is None else float(turn.reward)
                images = [Image.with_token(token) for token in dict.fromkeys(turn.prompt_ids) if token < 0]
                samples.append(Sample(runtime.step, set_name, task, role, prompt, completion, reward, images))
        return samples


def _encodable(text: str) -> str:
    """JSON data may hold half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def reported_config(run_dir: Path) -> dict[str, Any]:
    """The run's config, with its packages' versions and its hardware."""
    info = json.loads((run_dir / "run.json").read_bytes())
    config: dict[str, Any] = yaml.safe_load((run_dir / "config.yaml").read_bytes())
    return mask_secrets(config | {key: info[key] for key in ("packages", "plugins", "hardware")})


def flat_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, bool | int | float | str]:
    """By dotted key. Lists and null become text."""
    flat: dict[str, bool | int | float | str] = {}
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            flat |= flat_config(value, f"{prefix}{name}.")
        elif isinstance(value, bool | int | float | str):
            flat[f"{prefix}{name}"] = value
        else:
            flat[f"{prefix}{name}"] = json.dumps(value, ensure_ascii=False)
    return flat


def recorded_steps(run_dir: Path) -> dict[int, Metrics]:
    """The metrics of each step so far. When a run resumes, it has dropped the steps after its checkpoint."""
    lines = (run_dir / "metrics.jsonl").read_bytes().splitlines()
    return {int(row["step"]): row for row in map(json.loads, lines)}


def sweep_name(run_dir: Path) -> str | None:
    parent = run_dir.resolve().parent
    return parent.name if (parent / "multirun.yaml").is_file() else None  # A sweep writes this file above its runs.


def require_package(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise RlplugError(f"tracker={extra} needs {module}. In rlplug's folder, run: pip install '.[{extra}]'")
