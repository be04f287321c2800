"""Runs training as a Hydra application, so that Hydra's sweepers and launchers drive it.

Hydra has no public way to set an application's config loader, so this module alone uses `hydra._internal`.
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlplug.config.compose import compose, escaped, rebuild
from rlplug.config.overrides import parse, settings
from rlplug.config.values import TYPE, describe
from rlplug.errors import RlplugError
from rlplug.registry import registry
from rlplug.runs.folder import fresh_path
from rlplug.runs.training import run
from rlplug.seeding import derive
from rlplug.terminal import show_log


@dataclass(frozen=True)
class Sweep:
    root: str
    keys: tuple[str, ...]

    def folder(self, overrides: Sequence[Override]) -> str:
        """A job's folder, named from its swept values."""
        values = {override.key_or_group: override.get_value_element_as_str() for override in overrides}
        name = ",".join(f"{key}={values[key]}" for key in self.keys if key in values) or "job"
        safe = re.sub(r"[^\w.,=+\[\]-]", "_", name)[:150]
        return f"{self.root}/{name if safe == name else f'{safe}-{derive(name) % 16**6:06x}'}"


class Loader(ConfigLoaderImpl):
    """Leaves the `hydra` section to Hydra, and merges the job's sections by rlplug's precedence."""

    sweep: Sweep | None = None

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed = parse(overrides)
        ours = [override for override in parsed if not override.is_hydra_override()]
        hydras = [str(override.input_line) for override in parsed if override.is_hydra_override()]
        config = super().load_configuration(config_name, hydras, run_mode, from_shell, validate_sweep_overrides)
        with open_dict(config):
            config.hydra.overrides.task = escaped([override.input_line for override in ours])
            if run_mode is RunMode.RUN:
                given = settings(ours) | ({"run_dir": self.sweep.folder(ours)} if self.sweep else {})
                (job_config := compose(given)).check()
                config.merge_with(escaped(describe(job_config)))
            elif self.sweep:
                config.hydra.sweep.dir = self.sweep.root
                config.hydra.overrides.task = [override.input_line for override in ours]
        return config


def job(config: DictConfig) -> float | None:
    """Returns the final evaluation reward, which a sweeper may optimise."""
    show_log()  # A launcher's workers do not pass through main().
    plain: Any = OmegaConf.to_container(config, resolve=True)
    rewards = run(rebuild(plain)).series("eval/reward")
    return rewards[-1] if rewards else None


def launch(options: argparse.Namespace) -> None:
    for kind, entries in registry().entries.items():
        for name, entry in entries.items():
            ConfigStore.instance().store(name, {TYPE: name}, group=kind, provider=entry.package)
    version.setbase("1.3")
    loader = Loader(create_config_search_path("pkg://rlplug.conf"))
    app = Hydra("rlplug", loader)
    GlobalHydra.instance().initialize(app)
    try:
        if options.cfg:
            app.show_cfg("hydra", options.overrides, options.cfg, options.package, options.resolve)
        elif options.multirun:
            loader.sweep = _sweep(parse(options.overrides))
            app.multirun("hydra", job, [*options.overrides, "hydra.mode=MULTIRUN"], with_log_configuration=False)
        else:
            app.run("hydra", job, options.overrides, with_log_configuration=False)
    except HydraException as error:
        raise RlplugError(str(error).partition("\nConfig search path")[0].strip()) from error
    finally:
        GlobalHydra.instance().clear()


def _sweep(overrides: Sequence[Override]) -> Sweep:
    fixed = settings([override for override in overrides if override.key_or_group == "run_dir"])
    keys = tuple(override.key_or_group for override in overrides if override.is_sweep_override())
    return Sweep(str(fixed.get("run_dir") or fresh_path()), keys)
