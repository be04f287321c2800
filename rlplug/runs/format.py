"""The version of the run folder's format. It is checked before anything else in a folder is read."""

import json
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError

FORMAT = 1


def read_info(run_dir: Path) -> dict[str, Any]:
    """The content of `run.json`."""
    if not (file := run_dir / "run.json").is_file():
        raise RlplugError(f"{run_dir} is not a run folder: it has no run.json.")
    try:
        info: dict[str, Any] = json.loads(file.read_bytes())
        newer = info["format"] > FORMAT
    except (ValueError, LookupError, TypeError) as error:
        raise RlplugError(f"{file} is damaged, or not rlplug's ({error!r}). Restore it from a copy.") from error
    if newer:
        raise RlplugError(f"{run_dir} has format {info['format']}, and this rlplug reads {FORMAT}. Upgrade rlplug.")
    return info
