"""Runs training as a Hydra application, so that Hydra's sweepers and launchers drive it.

Hydra has no public way to set an application's config loader, so this module alone uses `hydra._internal`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from rlplug.api.run import run
from rlplug.cli.sweep import Sweep, run_job
from rlplug.config.compose import compose, escaped, rebuild
from rlplug.config.overrides import parse, settings
from rlplug.config.registry import registry
from rlplug.config.secrets import refuse_secrets
from rlplug.config.values import TYPE, describe
from rlplug.interfaces.compute import several_processes
from rlplug.interfaces.errors import RlplugError
from rlplug.runs.folder import read_yaml
from rlplug.runs.run_dirs import fresh_path
from rlplug.toolkit.terminal import say
from rlplug.training.data import load_data

OPTUNA_DEFAULTS = {"direction": "maximize", "max_failure_rate": 1.0}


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
                values = {each.package or each.key_or_group: each.get_value_element_as_str() for each in ours}
                given = settings(ours)
                if self.sweep:
                    given["run_dir"] = self.sweep.folder(values, compose(given | {"resume": False}))
                (job_config := compose(given)).check()
                config.merge_with(escaped(describe(job_config)))
            elif self.sweep:
                config.hydra.sweep.dir = escaped(str(self.sweep.root))
                config.hydra.overrides.task = [override.input_line for override in ours]
        return config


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
            _sweep(app, loader, parse(options.overrides))
        else:
            app.run("hydra", lambda config: run(rebuild(_plain(config))), options.overrides, False)
    except HydraException as error:
        raise RlplugError(str(error).partition("\nConfig search path")[0].strip()) from error
    finally:
        GlobalHydra.instance().clear()


def _sweep(app: Hydra, loader: Loader, overrides: Sequence[Override]) -> None:
    if several_processes():
        raise RlplugError("A sweep starts its own processes. Run it without torchrun, or start torchrun for each job.")
    lines = [str(override.input_line) for override in overrides]
    fixed = [override for override in overrides if not (override.is_sweep_override() or override.is_hydra_override())]
    refuse_secrets(given := settings(fixed))  # Hydra stores the overrides before it checks any job.
    if given.get("resume") is True and "run_dir" not in given:
        raise RlplugError("resume=true needs the folder of the sweep to continue: add run_dir=FOLDER.")
    root = Path(str(given["run_dir"])).expanduser() if given.get("run_dir") else fresh_path()
    sweep = loader.sweep = Sweep(root, frozenset(each.package or each.key_or_group for each in fixed))
    sweep.begin(given.get("resume") is True)
    try:
        if "hydra/sweeper=optuna" in lines:
            _check_search(loader, overrides)
            lines = [f"hydra.sweeper.{key}={value}" for key, value in OPTUNA_DEFAULTS.items()] + lines
        app.multirun("hydra", _job, [*lines, "hydra.mode=MULTIRUN"], with_log_configuration=False)
    except ValueError as error:
        if "hydra/sweeper=optuna" not in lines:
            raise
        sweep.report_failures()  # Optuna raises this also if no trial succeeded.
        raise RlplugError(f"Optuna cannot search ({error}). Check the swept ranges.") from error
    finally:
        sweep.tidy()
    if "hydra/sweeper=optuna" in lines and "best_value" in (best := read_yaml(root / "optimization_results.yaml")):
        say(f"The best trial had {best['best_params']}, with a final eval/reward of {best['best_value']:.4g}.")
    say(f"The sweep is in {root}. To see what it found: rlplug compare {root}")
    sweep.report_failures()


def _check_search(loader: Loader, overrides: Sequence[Override]) -> None:
    """Trials are not known beforehand, so each swept key is tried at each of its choices, or at both its ends."""
    choices = [_tried(override) for override in overrides if not override.is_hydra_override()]
    for place in range(max(map(len, choices), default=1)):
        config = loader.load_configuration(
            "hydra", [lines[min(place, len(lines) - 1)] for lines in choices], RunMode.RUN
        )
        if not config.trainer.eval_every:
            raise RlplugError("Optuna optimises the final eval/reward. Set trainer.eval_every above 0.")
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    if not load_data(rebuild(_plain(job))).evaluation:
        raise RlplugError("Optuna optimises the final eval/reward, but the task holds nothing out. Set eval.tasks.")


def _tried(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    span: Any = override.value()
    values = (span.start, span.end) if override.is_interval_sweep() else override.sweep_string_iterator()
    return [f"{override.get_key_element()}={value}" for value in values]


def _job(config: DictConfig) -> float | None:
    return run_job(_plain(config), in_parallel=HydraConfig.get().runtime.choices["hydra/launcher"] != "basic")


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True)
