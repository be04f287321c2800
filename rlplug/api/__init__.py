"""The commands, from Python. What they need is imported late, so that importing rlplug stays quick."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rlplug.config.registry import registry
from rlplug.interfaces.component import Component
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.settings import TRAINING_ONLY, Config
from rlplug.runs.result import Result


def train(*overrides: str, **settings: Any) -> Result:
    """Does what `rlplug train` does.

    `overrides` are written as on the command line. `settings` are top-level keys, and take names, dictionaries of
    options and component objects; `reward` also takes plain functions in TRL's style, and lists:

        train("task=gsm8k", loss=MyLoss(), reward=["math", my_function], trainer={"steps": 100})
    """
    from rlplug.api.run import run

    return run(configure(*overrides, **settings))


def configure(*overrides: str, **settings: Any) -> Config:
    """The checked config that `train` would run with these arguments."""
    config = _compose(overrides, settings)
    config.check()
    return config


def evaluate(run: str | Path | None = None, *overrides: str, **settings: Any) -> dict[str, float]:
    """The `eval/` metrics of a run's last checkpoint, of the checkpoint that `run` names, or else of `model.name`."""
    from rlplug.api.from_checkpoint import evaluate_checkpoint
    from rlplug.training.checkpoints import locate

    # A sweep's folders have "=" in their names.
    if isinstance(run, str) and "=" in run and "/" not in run.partition("=")[0] and not Path(run).is_dir():
        overrides, run = (run, *overrides), None
    folder, checkpoint = locate(run) if run is not None else (None, None)
    saved = {key: value for key, value in folder.config().items() if key not in TRAINING_ONLY} if folder else None
    config = _compose(overrides, settings, saved)
    config.check(training=False)
    return evaluate_checkpoint(config, checkpoint)


def export(
    run: str | Path,
    out: str | Path,
    *overrides: str,
    adapter: bool = False,
    policy: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
) -> Path:
    """Writes a run's policy as a Hugging Face folder: merged weights, or a PEFT adapter."""
    from rlplug.api.from_checkpoint import export_checkpoint
    from rlplug.training.checkpoints import locate

    folder, checkpoint = locate(run)
    saved = {key: folder.config()[key] for key in ("model", "backend")}
    saved["backend"].setdefault("rounding", _rounding_of_older_run(folder.info(), saved["model"], dtype))
    # A merge needs neither the run's accelerator nor its precision. Its rounding holds on the other back end too.
    plain = {"backend": {"device": "cpu", "precision": "fp32"}}
    config = _compose([f"backend.rounding={saved['backend']['rounding']}", *overrides], plain, saved)
    if config.backend.framework != saved["backend"]["type"] and saved["model"].get("quantize") and not adapter:
        raise RlplugError("Each back end quantises in its own way. Merge on the run's own, or export with --adapter.")
    return export_checkpoint(config, checkpoint, Path(out).expanduser(), adapter, policy, dtype)


def _rounding_of_older_run(info: Mapping[str, Any], model: Mapping[str, Any], dtype: str) -> str:
    """Full weights that trained in bfloat16 were evaluated at their nearest values. Any others lose less unbiased."""
    has_adapter = model.get("adapter") or model.get("lora", {}).get("rank")
    was_evaluated = info["hardware"].get("precision") == "bf16" and dtype == "bfloat16" and not has_adapter
    return "nearest" if was_evaluated else "unbiased"


def _compose(overrides: Sequence[str], settings: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Config:
    from rlplug.config import overrides as grammar
    from rlplug.config.compose import compose
    from rlplug.toolkit.terminal import show_log

    show_log()
    if not all(isinstance(override, str) for override in overrides):
        raise RlplugError('Positional arguments are overrides such as "trainer.steps=5". Pass the rest by keyword.')
    keywords: dict[str, Any] = {}
    for key, value in settings.items():
        grammar.assign(keywords, key, value)
    for section in (keywords, keywords.get("eval")):
        if isinstance(section, dict) and "reward" in section:
            section["reward"] = _rewards(section["reward"])
    return compose(grammar.settings(grammar.parse(overrides)), keywords, saved)


def _rewards(given: Any) -> Any:
    """Gives a label to each function and object."""
    if not isinstance(given, Mapping):
        items, given = given if isinstance(given, list | tuple) else [given], {}
        for item in items:
            label = _label(item)
            given[label if label not in given else f"{label}_{len(given) + 1}"] = item
    return {
        label: {"type": "python", "function": item} if callable(item) and not isinstance(item, Component) else item
        for label, item in given.items()
    }


def _label(item: Any) -> str:
    if isinstance(item, Component):
        return registry().name_of(type(item)).rpartition(".")[2]
    return item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__).strip("<>")
