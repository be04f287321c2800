"""Stacks the layers: defaults < suggestions < algorithm < experiment < a resumed run < command line < keywords."""

import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import MISSING
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlplug.config.merge import Layer, Merger
from rlplug.config.overrides import assign
from rlplug.config.registry import registry
from rlplug.config.secrets import refuse_secrets
from rlplug.config.values import check_values, describe
from rlplug.interfaces.component import components
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import read_yaml
from rlplug.runs.format import read_info
from rlplug.toolkit.paths import existing_path


def compose(
    overrides: Mapping[str, Any], keywords: Mapping[str, Any] | None = None, saved: Mapping[str, Any] | None = None
) -> Config:
    """`saved` is a run's config, which takes the place of the presets. The result is not checked as a whole yet."""
    given = [Layer(overrides, command_line=True), Layer(keywords or {})]
    stored = _stored(given) if saved is None else [Layer(saved, stored=True)]
    defaults = Layer({"backend": _default_backend()} | read_yaml(Path(str(files("rlplug.conf") / "defaults.yaml"))))
    # A resumed run holds all that its presets said, and their files may have moved since.
    experiment = _preset("experiment", _last([defaults, *given], "experiment")) if not stored else []
    algorithm = _preset("algorithm", _last([defaults, *experiment, *given], "algorithm")) if not stored else []
    # A user's own file that is named again counts as it is now, so that an edit takes effect or is refused.
    again = str(_last(given, "experiment")) if stored and saved is None else ""
    edited = _preset("experiment", again) if _is_file(again) and Path(again).expanduser().is_file() else []
    layers = [*algorithm, *experiment, *stored, *edited, *given]

    # The draft tells which components make suggestions, and what interpolations refer to.
    draft = Merger(lambda text, key: MISSING).section(Config, [defaults, *layers], "")
    # What is only evaluated on has no say in training.
    suggestions = [Layer(x.suggests, strict=False) for k, x in components(draft).items() if not k.startswith("eval.")]
    layers = [defaults, *suggestions, *layers]
    config: Config = Merger(lambda text, key: _expand(text, key, draft)).section(Config, layers, "")
    check_values(config)
    refuse_secrets(describe(config))
    return config


def rebuild(described: Mapping[str, Any]) -> Config:
    """The config that `describe` wrote out."""
    config: Config = Merger(lambda text, key: text).section(Config, [Layer(described)], "")
    config.check()
    return config


def escaped(value: Any) -> Any:
    """Plain data that OmegaConf hands back unchanged."""
    if isinstance(value, Mapping):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _expand(text: str, key: str, draft: Config) -> Any:
    setup_globals()  # Hydra's resolvers, such as ${now:...}
    try:
        return OmegaConf.create(escaped(describe(draft)) | {"_": text})["_"]
    except OmegaConfBaseException as error:
        raise RlplugError(f"Cannot resolve {key}={text} ({first_line(error)}).") from error


def _default_backend() -> str:
    return "mlx" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "torch"


def _last(layers: list[Layer], key: str) -> Any:
    return next((layer.value[key] for layer in reversed(layers) if key in layer.value), None)


def _is_file(preset: Any) -> bool:
    return str(preset).endswith((".yaml", ".yml"))


def _preset(kind: str, name: Any) -> list[Layer]:
    if name is None:
        return []
    preset: dict[str, Any] = {}
    for key, value in read_yaml(existing_path(name, kind) if _is_file(name) else registry().find(kind, name)).items():
        assign(preset, str(key), value)
    return [Layer(preset, preset=True)]


def _stored(given: list[Layer]) -> list[Layer]:
    if _last(given, "resume") is not True:
        return []
    if (run_dir := _last(given, "run_dir")) is None:
        raise RlplugError("resume=true needs the folder of the run to continue: add run_dir=FOLDER.")
    file = Path(str(run_dir)).expanduser() / "config.yaml"
    return [Layer(read_yaml(file), stored=True)] if file.is_file() and read_info(file.parent) else []
