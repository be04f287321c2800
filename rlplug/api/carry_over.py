"""What goes on and what starts anew when a run is forked, or resumed with other options. `continuing.py` asks.

`options` are the keys that differ from the config under which the checkpoint was written, each with both values.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlplug.api.assembly import Assembly
from rlplug.api.resuming import adjustable_keys, replaced_components, without
from rlplug.config.evaluation import PRESENTATION
from rlplug.interfaces.keys import TYPE, within
from rlplug.interfaces.settings import Config
from rlplug.runs.changes import Options
from rlplug.runs.component_state import read_state_json
from rlplug.training import checkpoints
from rlplug.training.checkpoints import PendingStep
from rlplug.training.jobs import as_loaded

logger = logging.getLogger(__name__)
OF_ONE_COMMAND = ["run_dir", "resume", "accept_changes", "fork"]


def recorded_options(options: Options, config: Config, has_other_tasks: bool) -> Options:
    """Those that can change a result. They include some that a resumed run could always change."""
    kept = ["trainer.eval_every"]
    if config.trainer.schedule != "constant":
        kept.append("trainer.steps")
    ignored = [key for key in config.may_change() if key not in kept]
    if has_other_tasks:  # A data file's path then says more than where the file is.
        ignored = [key for key in ignored if not key.startswith(("task.", "eval.tasks."))]
    return without(options, [*ignored, *OF_ONE_COMMAND])


def chooses_evaluation_tasks(options: Options) -> bool:
    """Whether the options ask for other tasks to evaluate on, or for other prompts."""
    for key in options:
        if "reward" in key.split("."):
            continue
        is_a_limit = key.startswith("eval.") and key.endswith(".limit")
        if is_a_limit or within(key, ["task", "eval.tasks", "eval.subset", "eval.inherit"]):
            return True
    return False


def unexplained_sets(was: Mapping[str, Any], now: Mapping[str, Any], options: Options) -> list[str]:
    """The sets of two results of `Data.summary` that differ, although the options do not ask for that."""
    if any(within(key, ["task"]) and "reward" not in key.split(".") for key in options):
        return []
    has_other_limit = any(within(key, ["generator"]) for key in options)  # It decides which prompts are too long.
    has_other_sets = chooses_evaluation_tasks(options)
    names = []
    for name in was["hashes"] | now["hashes"]:
        before, after = _counts(was, name), _counts(now, name)
        if name == "train":
            is_explained = (has_other_limit or has_other_sets) and before != after and sum(before) == sum(after)
        else:
            is_explained = has_other_sets or (has_other_limit and before[1] != after[1])
        if was["hashes"].get(name) != now["hashes"].get(name) and not is_explained:
            names.append(name)
    return names


def _counts(summary: Mapping[str, Any], name: str) -> tuple[int, int, int]:
    """How many of a set's tasks were kept, were too long, and left training for an evaluation set."""
    too_long = summary.get("dropped_too_long", {}).get(name, 0)
    return summary["tasks"].get(name, 0), too_long, summary.get("dropped_in_evaluation", 0)


def restore(
    checkpoint: Path, parts: Assembly, options: Options, was: Mapping[str, Any], now: Mapping[str, Any]
) -> PendingStep | None:
    """Loads all of a checkpoint that still applies, and says what does not. `was` and `now` are `run.json`'s."""
    config, state = parts.runtime.config, parts.state
    saved = read_state_json(checkpoint)
    replaced = replaced_components(options)

    restarted = _restarted_components(config, options, was["starting_states"], now["starting_states"])
    for key in restarted:
        if key in saved["components"]:
            logger.info("%s starts without its stored state, since %s.", key, restarted[key])
    # A critic or a frozen copy has the config key of its component as its name.
    networks = [name for name in state.checkpointed() if not name.startswith("policies/")]
    new_networks = [name for name in networks if name not in saved["versions"] or name.partition("/")[2] in replaced]
    if not options:
        new_networks = []  # So that one which the checkpoint should hold is an error.
    for name in new_networks:
        start = "the policy's present weights" if name in state.copies else "the model's starting weights"
        logger.info("%s is new, and starts from %s.", name, start)
    has_other_optimizer = any(within(key, ["trainer.optimizer"]) for key in options)
    if has_other_optimizer:
        logger.info("trainer.optimizer has changed, so the optimiser starts without state.")

    components = {key: part for key, part in config.parts().items() if key not in restarted}
    pending = checkpoints.restore(
        checkpoint, components, state, new_networks=new_networks, policy_moments=not has_other_optimizer
    )
    if reads_other_rows(options) and was["data"]["hashes"]["train"] != now["data"]["hashes"]["train"]:
        logger.info("The tasks are other ones, so their first epoch begins.")
        state.drawn = 0
        state.in_flight = {}
        state.returned = []
    _carry_tasks_over(parts, options)
    return pending


def _carry_tasks_over(parts: Assembly, options: Options) -> None:
    """Groups that were sampled ahead under other options do not train. Their tasks are drawn again."""
    state, tasks = parts.state, parts.runtime.tasks
    if without(options, ["eval", "trainer.eval_every", "trainer.steps"]):
        state.returned += [job["task"] for job in state.in_flight.get("jobs", ())]
        state.in_flight = {}
    if state.returned and any(within(key, ["task"]) for key in options):  # Their prompts may have changed.
        by_id = {task.id: task for task in tasks}
        state.returned = [by_id[task.id] for task in state.returned if task.id in by_id]
    else:
        state.returned = as_loaded(state.returned, tasks)


def reads_other_rows(options: Options) -> bool:
    """Whether the options change more of the task than how its rows are presented."""
    return any(within(key, ["task"]) and set(key.split(".")).isdisjoint(PRESENTATION) for key in options)


def _restarted_components(
    config: Config, options: Options, was: Mapping[str, str], now: Mapping[str, str]
) -> dict[str, str]:
    """By config key, why a component does not take its stored state. `was` and `now` hash its starting state."""
    replaced = replaced_components(options)
    options = without(options, [key for key in adjustable_keys(config) if key != "eval"])
    experience = _decides_experience(config)
    has_other_experience = any(within(key, experience) for key in options)
    reasons = {}
    for key in config.parts():
        section = key.partition(".")[0]
        has_other_options = any(within(option, [section]) for option in options)
        if key in replaced:
            reasons[key] = "it is of another class"
        elif has_other_options and was.get(key) != now.get(key):
            # As with a coefficient that adapts from a given value. The stored state would undo the new option.
            reasons[key] = "the new options may give it another state to start from"
        elif section == "selector" and has_other_experience:
            reasons[key] = "that is of other tasks, completions or rewards"
    return reasons


def _decides_experience(config: Config) -> list[str]:
    """The keys under which a selector's state, such as pass rates by task or a buffer of groups, was gathered."""
    keys = ["task", "reward", "shaping", f"generator.{TYPE}", "generator.processors", "model.reference"]
    needs = config.needs()
    if needs.greedy or needs.sampler_top_k:  # Groups that were sampled for another method lack these.
        keys += ["advantage", "loss"]
    return keys
