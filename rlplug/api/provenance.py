"""What `run.json` records about the code and the machine."""

import hashlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from rlplug.config.registry import Plugin, registry
from rlplug.interfaces.settings import Config

PACKAGES = {"rlplug", "torch", "transformers", "tokenizers", "mlx", "mlx-lm", "bitsandbytes", "numpy", "math-verify"}


def provenance(config: Config) -> dict[str, Any]:
    installed = {dist.name: dist.version for name in PACKAGES for dist in metadata.distributions(name=name)}
    return {
        "python": platform.python_version(),
        "packages": dict(sorted(installed.items())),
        "plugins": {p.package: {"version": p.version, "source_hash": source_hash(p)} for p in registry().plugins},
        "hardware": {"platform": platform.platform(), "cores": os.cpu_count(), **config.backend.hardware()},
    }


def source_hash(plugin: Plugin) -> str:
    """Of the top-level package's code and presets, since an editable install changes under one version."""
    top = __import__(plugin.module.__name__)
    folders = [Path(folder) for folder in getattr(top, "__path__", [])]
    files = [file for folder in folders for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".yaml")]
    digest = hashlib.sha256()
    for file in files or [Path(str(top.__file__))]:
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:16]
