"""The version of the run folder's format. It is checked before anything else in a folder is read.

Format 2 moved the arrays of components' state from `state.json` to `state.safetensors`, and added `sources` to
`run.json`. A checkpoint's own tags say how each array is stored, so one folder may hold checkpoints of both formats.

Format 3 moved tasks from the rollouts' lines to `tasks.jsonl`. One folder may hold lines of both kinds.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from rlplug.interfaces.errors import RlplugError

FORMAT = 3


def read_info(run_dir: Path) -> dict[str, Any]:
    """The content of `run.json`, with the keys of the present format."""
    if not (file := run_dir / "run.json").is_file():
        raise RlplugError(f"{run_dir} is not a run folder: it has no run.json.")
    try:
        info: dict[str, Any] = json.loads(file.read_bytes())
        newer = info["format"] > FORMAT
    except (ValueError, LookupError, TypeError) as error:
        raise RlplugError(f"{file} is damaged, or not rlplug's ({error!r}). Restore it from a copy.") from error
    if newer:
        raise RlplugError(f"{run_dir} has format {info['format']}, and this rlplug reads {FORMAT}. Upgrade rlplug.")
    info.setdefault("sources", {})
    info.setdefault("accepted_changes", [])
    return info


def read_config(run_dir: Path) -> dict[str, Any]:
    """The content of `config.yaml`."""
    file = run_dir / "config.yaml"
    try:
        config = yaml.safe_load(file.read_bytes())
    except (FileNotFoundError, yaml.YAMLError) as error:
        raise RlplugError(f"Cannot read {file} ({' '.join(str(error).split())}). Restore it from a copy.") from error
    if not isinstance(config, dict) or not {"model", "backend", "trainer"} <= config.keys():
        raise RlplugError(f"{file} is empty or cut short. Restore it from a copy.")
    return config
