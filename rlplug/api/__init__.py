"""The commands, from Python. What they need is imported late, so that importing rlplug stays quick."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.settings import Config
from rlplug.runs.result import Result

if TYPE_CHECKING:
    from rlplug.config.presets import Arguments

PUSH_TIMEOUT = 60.0


def train(*overrides: str | Mapping[Any, Any], **settings: Any) -> Result:
    """Does what `rlplug train` does.

    `overrides` are written as on the command line. One may be a whole config instead, such as the one that your own
    `@hydra.main` receives. `settings` are top-level keys, and take names, dictionaries of options and component
    objects. `reward` also takes plain functions in TRL's style, and lists. `task` also takes a `datasets.Dataset`, a
    data frame or a list of rows:

        train("model.lora.rank=8", task=rows, loss=MyLoss(), reward=["math", my_function], trainer={"steps": 100})

    The run uses the objects themselves, so you can read their state afterwards. Make new ones for the next run,
    since it refuses an object whose state an earlier run has changed.
    """
    from rlplug.api.run import run

    return run(configure(*overrides, **settings))


def configure(*overrides: str | Mapping[Any, Any], **settings: Any) -> Config:
    """The checked config that `train` would run with these arguments."""
    from rlplug.config.compose import compose

    config = compose(_arguments(overrides, settings))
    config.check()
    return config


def evaluate(
    run: str | Path | None = None,
    *overrides: str,
    out: str | Path | None = None,
    regrade: bool = False,
    save_every: int | None = None,
    **settings: Any,
) -> dict[str, float]:
    """The `eval/` metrics of a run's last checkpoint, of the checkpoint that `run` names, or else of `model.name`.

    The keywords are the options of `rlplug eval`. With `regrade`, it returns the scores of the last evaluated step.
    """
    from rlplug.api.evaluating import evaluations, is_override

    if isinstance(run, str) and is_override(run):
        overrides = (run, *overrides)
        run = None
    runs = [] if run is None else [run]
    *_, last = evaluations(runs, lambda: _arguments(overrides, settings), out, regrade, save_every, only_one_run=True)
    del last["run"]
    return last


def evaluate_all(
    runs: str | Path | Iterable[str | Path],
    *overrides: str,
    out: str | Path | None = None,
    regrade: bool = False,
    save_every: int | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """As `evaluate`, for several runs, checkpoints or folders of runs. Each result also names its `run`."""
    from rlplug.api.evaluating import evaluations

    paths = [runs] if isinstance(runs, str | Path) else list(runs)
    if not paths:
        raise RlplugError("evaluate_all was given no run. For a model, call evaluate('model.name=NAME').")
    return list(evaluations(paths, lambda: _arguments(overrides, settings), out, regrade, save_every))


def export(
    run: str | Path,
    out: str | Path,
    *overrides: str,
    adapter: bool = False,
    policy: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    best: bool = False,
) -> Path:
    """Writes a run's policy as a Hugging Face folder: merged weights or a PEFT adapter, with a model card.

    It takes the run's last checkpoint, or with `best` its best one. By default, `dtype` is the 16-bit type that the run
    trained in, or else the type that its base model is stored in.
    """
    from rlplug.api.exporting import best_checkpoint, export_run

    source = best_checkpoint(run) if best else run
    return export_run(source, Path(out).expanduser(), overrides, adapter, policy, dtype)


def push(
    folder: str | Path, repo: str, *, public: bool = False, replace: bool = False, timeout: float = PUSH_TIMEOUT
) -> str:
    """Uploads an export to a repository on the Hugging Face hub, which is created if need be. Returns its address.

    The repository must be private unless `public`, and hold no other files unless `replace`, which deletes them.
    `timeout` is how many seconds the hub may stay silent.
    """
    from rlplug.api.pushing import Destination, push_export

    return push_export(Path(folder).expanduser(), Destination(repo, public, replace, timeout))


def _arguments(arguments: Sequence[str | Mapping[Any, Any]], settings: Mapping[str, Any]) -> "Arguments":
    from rlplug.config.from_python import from_call
    from rlplug.toolkit.terminal import show_log

    show_log()
    return from_call(arguments, settings)
