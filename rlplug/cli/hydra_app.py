"""Runs training as a Hydra application, so that Hydra's sweepers and launchers drive it."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from rlplug.api.run import run
from rlplug.cli.devices import slurm_is_asked, wants_a_gpu
from rlplug.cli.job_loader import JobLoader
from rlplug.cli.job_server import close_server
from rlplug.cli.sweep import Sweep, run_job
from rlplug.cli.sweep_overrides import SweepOverrides
from rlplug.config.compose import rebuild
from rlplug.config.hydra_loader import ROOT, application
from rlplug.config.overrides import parse
from rlplug.config.presets import SEARCH_PATH
from rlplug.config.values import describe, option_types
from rlplug.interfaces.compute import several_processes
from rlplug.interfaces.errors import RlplugError, first_line, unknown
from rlplug.interfaces.keys import flatten
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import read_yaml
from rlplug.runs.run_dirs import fresh_path
from rlplug.toolkit.terminal import printable, say
from rlplug.training.data import load_data


def launch(options: argparse.Namespace) -> None:
    loader, lines = JobLoader(options.config_dir, options.config_name), options.overrides
    with application(loader) as app, _each_warning_once():
        if options.info:
            with _own_root_logger():
                app.show_info(options.info, ROOT, lines)
        elif options.cfg:
            _show_config(app, loader, options)
        elif options.dry_run:
            if options.multirun:
                raise RlplugError("--dry-run shows one job. Leave out -m, and give each swept key one value.")
            from rlplug.api.dry_run import dry_run

            dry_run(rebuild(_job_section(loader.load_configuration(ROOT, lines, RunMode.RUN))))
        elif options.multirun or loader.hydra_section(parse(lines), RunMode.MULTIRUN).hydra.mode is RunMode.MULTIRUN:
            _sweep(app, loader, parse(lines))
        else:
            app.run(ROOT, lambda config: run(rebuild(_job_section(config))), lines, False)


def _show_config(app: Any, loader: JobLoader, options: argparse.Namespace) -> None:
    """The job's section is printed resolved, and with its text as it is, which Hydra would escape or refuse."""
    names = [] if options.package in (None, "_global_") else options.package.split(".")
    if options.cfg == "hydra" or (options.cfg == "all" and names[:1] in ([], ["hydra"])):
        app.show_cfg(ROOT, options.overrides, "hydra", options.package, options.resolve)
        if options.cfg == "hydra" or names:
            return
    shown = job = _job_section(loader.load_configuration(ROOT, options.overrides, RunMode.RUN))
    for name in names:
        if not isinstance(shown, dict) or name not in shown:
            raise unknown("--package", options.package, {*job, *flatten(job)})
        shown = shown[name]
    if isinstance(shown, dict | list):
        header = f"# @package {options.package}\n" if names else ""
        print(header + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
    else:
        print(printable(str(shown)))


def _sweep(app: Any, loader: JobLoader, typed: Sequence[Override]) -> None:
    if several_processes():
        raise RlplugError("A sweep starts its own processes. Run it without torchrun, or start torchrun for each job.")
    master = loader.hydra_section(typed, RunMode.MULTIRUN)
    sweeper: Any = OmegaConf.to_container(master.hydra.sweeper, resolve=False)
    overrides = SweepOverrides.of(sweeper.get("params") or {}, typed)
    hydras = [override for override in typed if override.is_hydra_override()]
    # Hydra stores the overrides before it checks any job, so one that holds a secret has to be refused first.
    jobs, lacked = [], []
    for sample in ([*hydras, *parse(lines)] for lines in overrides.samples(loader)):
        with loader.standing_in(loader.hydra_section(sample, RunMode.RUN), "sweep") as draft:
            sample, errors = loader.usable(sample)
            lacked.append(errors)
            jobs.append(loader.job(sample, loader.output_folder(draft, "sweep", sample), resumes=False))
    for key in (key for key in lacked[0] if all(key in errors for errors in lacked)):
        raise lacked[0][key]
    if searches := sweeper["_target_"].endswith("OptunaSweeper"):
        _check_search(jobs)
    lines = [str(override.input_line) for override in hydras] + _gpu_request(master, jobs) + ["hydra.mode=MULTIRUN"]
    sweep = Sweep(root := _root(jobs))
    loader.sweep, loader.first_job = (sweep, overrides), describe(jobs[0], absolute=False)
    sweep.begin(jobs[0].resume)
    try:
        app.multirun(ROOT, partial(_job, loader), [*overrides.lines, *lines], with_log_configuration=False)
    except InterpolationResolutionError as error:  # Jobs run in other processes, so it is about Hydra's own section.
        raise RlplugError(f"Cannot resolve a setting under hydra ({first_line(error)}).") from error
    except ValueError as error:
        if not searches:
            raise
        sweep.report_failures()  # Optuna raises this also if no trial succeeded.
        raise RlplugError(f"Optuna cannot search ({error}). Check the swept ranges.") from error
    finally:
        close_server()
        sweep.tidy()
    if searches and "best_value" in (best := read_yaml(root / "optimization_results.yaml")):
        say(f"The best trial had {best['best_params']}, with a final eval/reward of {best['best_value']:.4g}.")
    say(f"The sweep is in {root}. To see what it found: rlplug compare {root}")
    sweep.report_failures()


def _root(jobs: Sequence[Config]) -> Path:
    if len({job.run_dir for job in jobs}) > 1:
        raise RlplugError(
            "In a sweep, run_dir is the folder of the whole sweep, so it cannot depend on a swept key. "
            "Each job gets a folder in it, named from its swept values."
        )
    if jobs[0].resume and not jobs[0].run_dir:
        raise RlplugError("resume=true needs the folder of the sweep to continue: add run_dir=FOLDER.")
    return jobs[0].run_dir.expanduser() if jobs[0].run_dir else fresh_path()


def _check_search(jobs: Sequence[Config]) -> None:
    """Trials are not known beforehand, so `jobs` stand for them."""
    for job in jobs:
        job.check()
        if not job.trainer.eval_every:
            raise RlplugError("Optuna optimises the final eval/reward. Set trainer.eval_every above 0.")
    if not load_data(jobs[-1]).evaluation:
        raise RlplugError("Optuna optimises the final eval/reward, but the task holds nothing out. Set eval.tasks.")


def _gpu_request(master: DictConfig, jobs: Sequence[Config]) -> list[str]:
    """Slurm gives a job no GPU unless it asks, and `backend.device=auto` would then train on the CPU."""
    launcher: Any = OmegaConf.to_container(master.hydra.launcher, resolve=False)
    if not launcher["_target_"].endswith("SlurmLauncher") or slurm_is_asked(launcher):
        return []
    if not any(wants_a_gpu(describe(job)) for job in jobs):
        return []
    say("Each job asks Slurm for one GPU. To change that, set hydra.launcher.gpus_per_node, or backend.device=cpu.")
    return ["hydra.launcher.gpus_per_node=1"]


def _job(loader: JobLoader, config: DictConfig) -> float | None:
    # It is composed again, since only now does Hydra know what `${hydra:job.num}` and its like stand for.
    hydra = HydraConfig.get()
    search_path = [line for line in hydra.overrides.hydra if line.startswith(SEARCH_PATH)]
    job = loader.job(loader.usable(parse([*search_path, *hydra.overrides.task]))[0], config.run_dir)
    launcher = str(hydra.launcher._target_).rpartition(".")[2]
    described = describe(job, absolute=False)
    return run_job(described, in_parallel=launcher != "BasicLauncher", shares_gpus=launcher == "JoblibLauncher")


def _job_section(config: DictConfig) -> Any:
    job = OmegaConf.masked_copy(config, list(option_types(Config)))
    return OmegaConf.to_container(job, resolve=True)


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Hydra loads a config several times, and a sweep's for each job."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    (logger := logging.getLogger("rlplug.config")).addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


@contextmanager
def _own_root_logger() -> Iterator[None]:
    """Hydra prints its information through the root logger, and leaves that at the level DEBUG."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
