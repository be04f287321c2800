"""Composes a run's config from layers of settings. A later layer goes over an earlier one:

defaults < components' suggestions < algorithm < a stored run's config < config files < command line < keywords

Suggestions are a component's `suggests`: defaults that it sets for other sections. A `Layer` holds the settings from
one source. The stored run is the one that is resumed, or a fork's parent.
`describe` converts a config to plain data, as a run stores it.
"""

import logging
import platform
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlplug.config.checks import check_values, refuse_unused_reference
from rlplug.config.forks import (
    is_same_parent,
    parent_layer,
    replaced_keys,
    stored_classes,
    suggestions,
    without_algorithm,
    without_replaced,
    without_suggested,
)
from rlplug.config.interpolation import Cache, Resolver
from rlplug.config.merge import Layer, Merger
from rlplug.config.overrides import as_list
from rlplug.config.presets import HYDRA, SEARCH_PATH, Arguments, Stack, defaults, last, overlaid, own_keys, stack
from rlplug.config.secrets import NOT_SECRET, refuse_secrets
from rlplug.config.stored import stored_layer, value_at
from rlplug.config.values import convert, describe
from rlplug.interfaces.compute import on_first_machine
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.hookspecs import UNNAMED
from rlplug.interfaces.keys import TYPE
from rlplug.interfaces.settings import Config, Eval, Trainer
from rlplug.runs.folder import RunFolder
from rlplug.training.parents import Parent, find_parent

logger = logging.getLogger("rlplug.config")
ADAPTER_LR_FACTOR = 10
"""LoRA learns like full training at about ten times its rate ("LoRA Without Regret", Schulman et al. 2025)."""


@dataclass(frozen=True)
class _Merged:
    config: Config
    merger: Merger
    not_secret: list[str]
    """The keys that the user says hold no secret."""
    variables: dict[str, Any]
    """The top-level keys that the user defines only to refer to them in `${...}`."""


def compose(
    arguments: Arguments, cache: Cache | None = None, resumes: bool = True, sweep: Path | None = None
) -> Config:
    """The config of a run, before `Config.check`. Without `resumes`, no run to resume is looked for.

    `sweep` is the folder of the sweep that the run is a job of.
    """
    resolver = Resolver() if cache is None else Resolver(cache)
    stored = None
    if resumes:
        direct = arguments.layers()
        stored = _stored(last(direct, "resume"), last(direct, "run_dir"))
    found = stack(arguments, resolver, optional=stored is not None)
    fork = _early_path(found, "fork", resolver)
    if fork and resumes and stored is None and last(_given(found), "resume") is True:
        stored = _stored(True, _early_path(found, "run_dir", resolver))  # A fork resumes without its parent.
    base = stored
    if fork and stored is None and on_first_machine():
        parent = find_parent(fork, sweep or _sweep_folder(found))
        base = parent_layer(parent)
        merged = _merge(_fork_layers(arguments, found, resolver, parent), resolver)
    else:
        merged = _merge(_layers(found, resolver, stored), resolver)

    # A file or an interpolation may be what says to resume, or which run. Then the config is merged once more.
    if resumes and stored is None and merged.config.resume:
        run_dir = merged.config.run_dir
        if run_dir is None:
            raise RlplugError("resume=true needs the folder of the run to continue: add run_dir=FOLDER.")
        stored = _stored(resume=True, run_dir=run_dir)
        if stored is not None:
            base = stored
            resolver = Resolver(resolver.cache)
            found = stack(arguments, resolver, optional=True)
            pinned = Layer({"run_dir": run_dir, "resume": True})
            merged = _merge([*_layers(found, resolver, stored), pinned], resolver)
    config = _checked(merged, base)
    # A command that sets a KL coefficient of 0 means it, as the baseline of a sweep over that coefficient does.
    sets_kl = any(override.key_or_group.endswith(".kl.coef") for override in arguments.overrides)
    inherits_reference = base is not None and value_at(overlaid(_given(found)), "model.reference") is None
    if stored is None and not sets_kl and not inherits_reference:
        refuse_unused_reference(config)
    return config


def compose_saved(arguments: Arguments, saved: Layer) -> Config:
    """With a run's config in the place of all presets, to evaluate or export that run."""
    return compose_layers([saved, *arguments.layers()], Resolver(), saved)


def compose_layers(layers: Sequence[Layer], resolver: Resolver, stored: Layer | None = None) -> Config:
    """The config that these layers give, from the lowest. `stored` is the one among them that a run stored."""
    if last([layer for layer in layers if not layer.stored], "fork"):
        raise RlplugError("fork starts a training run. To evaluate or export a checkpoint, give its folder alone.")
    return _checked(_merge(layers, resolver), stored)


def rebuild(described: Mapping[str, Any]) -> Config:
    """The config that `describe` wrote out."""
    config: Config = Merger().section(Config, [Layer(described)], "")
    config.check()
    return config


def _given(found: Stack) -> list[Layer]:
    return [*found.algorithm, *found.files, *found.direct]


def _early_path(found: Stack, key: str, resolver: Resolver) -> Path | None:
    """A top-level path that decides what is merged. A `${...}` in it may refer only to what the command gives."""
    value = resolver.early(last(_given(found), key), key, overlaid(_given(found)))
    if value == "":
        raise RlplugError(f"{key} is empty. Give it a folder, or leave it out.")
    return None if value is None else Path(convert(value, Path, key))


def _sweep_folder(found: Stack) -> Path | None:
    """Before a sweep has begun, `run_dir` is its folder."""
    run_dir = last(_given(found), "run_dir")
    return Path(run_dir) if isinstance(run_dir, str | Path) else None


def _layers(found: Stack, resolver: Resolver, stored: Layer | None) -> list[Layer]:
    """The layers from the lowest. A resumed run's `stored` config takes the place of the installed presets."""
    if stored is None:
        _refuse_overruled_algorithm(found.files, last(found.direct, "algorithm"))
        return _given(found)
    # A user's file that is named again is read as it is now, so that an edit takes effect or is refused.
    files = found.files if found.has_users_file else []
    layers = [stored, *files, *found.direct]
    named = _early_path(found, "fork", resolver)
    own = stored.value["fork"]
    if own and (named is None or is_same_parent(named, Path(own))):  # The parent's last checkpoint may be another now.
        layers.append(Layer({"fork": own}))
    return layers


def _fork_layers(arguments: Arguments, found: Stack, resolver: Resolver, parent: Parent) -> list[Layer]:
    """The parent's config under the command. What its user left to an algorithm or a component follows a new one."""
    base = parent_layer(parent)
    command = [*found.files, *found.direct, Layer({"fork": parent.name})]
    own_name = base.value["algorithm"]
    new_name = last(found.direct, "algorithm")
    _refuse_overruled_algorithm(found.files, new_name)
    is_switched = bool(new_name) and not _is_same_preset(own_name, new_name)
    own_algorithm = _algorithm_layers(arguments, resolver, own_name, optional=not is_switched)
    suggested = suggestions(stored_classes(base.value))
    has_adapter = any(value_at(base.value, key) for key in ("model.adapter", "model.lora.rank"))
    adapter = Layer({"model": {"lora": {"rank": int(has_adapter)}}}, strict=False)  # The default rate depends on it.

    def defaults_under(algorithm: Sequence[Layer]) -> dict[str, Any]:
        """The parent's config if its user had chosen nothing but its components and this algorithm."""
        layers = [*suggested.values(), *algorithm, adapter]
        config: dict[str, Any] = describe(_merge(layers, Resolver(resolver.cache), suggests=False).config)
        return config

    algorithm = found.algorithm if is_switched else []
    inherited = base
    if is_switched:
        old, new = defaults_under(own_algorithm), defaults_under(algorithm)
        # As in an experiment, the options that are left reach a component only if it has them.
        inherited = replace(base, value=without_algorithm(base.value, old, new, overlaid(algorithm)), preset=True)

    draft = _merge([*algorithm, inherited, *command], Resolver(resolver.cache)).config
    replaced = replaced_keys(base.value, draft)
    if replaced:
        old = defaults_under(own_algorithm)
        both = [*suggested.items(), *suggestions(draft.parts()).items()]
        kept = without_suggested(inherited.value, [layer for key, layer in both if key in replaced], old)
        inherited = replace(inherited, value=without_replaced(kept, replaced, old))
        algorithm = algorithm or own_algorithm  # It decides what has been left out, as it did in the parent.
    return [*algorithm, inherited, *command]


def _algorithm_layers(arguments: Arguments, resolver: Resolver, name: str | None, optional: bool) -> list[Layer]:
    """The layers of one algorithm's preset, which is sought where the command seeks its own."""
    search_path = [override for override in arguments.overrides if override.key_or_group == SEARCH_PATH]
    alone = Arguments(search_path, {"algorithm": name}, search_path=arguments.search_path)
    return stack(alone, Resolver(resolver.cache), optional).algorithm


def _refuse_overruled_algorithm(files: Sequence[Layer], algorithm: str | None) -> None:
    """A whole config, such as a run's, goes over all that an algorithm sets. Another one would change only its name."""
    for layer in files:
        is_whole = all(value_at(layer.value, f"{kind}.{TYPE}") for kind in ("loss", "advantage", "selector"))
        own = layer.value.get("algorithm")
        if is_whole and own and algorithm and not _is_same_preset(own, algorithm):
            raise RlplugError(
                f"algorithm={algorithm} would change nothing, since the config file has all the settings of {own}. "
                "Change its parts, as with loss=NAME, or give that run's own options in place of the file."
            )


def _is_same_preset(first: object, second: str) -> bool:
    """A run stores a preset's file by its absolute path."""
    return Path(str(first)).name == Path(second).name


def _merge(layers: Sequence[Layer], resolver: Resolver, suggests: bool = True) -> _Merged:
    """Merges again and again, until no interpolation waits for another. `suggests` adds components' suggestions."""
    not_secret = [str(key) for layer in layers for key in as_list(layer.value.get(NOT_SECRET))]
    variables = own_keys(layers)
    layers = [_without(layer, [HYDRA]) if layer.preset else layer for layer in layers]
    layers = [_without_default_limit(_without(layer, [*variables, NOT_SECRET])) for layer in layers]
    base = Layer({"backend": _default_backend()} | defaults())
    while True:
        # The draft tells which components make suggestions.
        draft = Merger(resolver).section(Config, [base, *_without_unnamed(layers)], "")
        merger = Merger(resolver)
        suggested = _suggestions(draft) if suggests else []
        all_layers = [base, *suggested, *layers, *_adapter_rate(draft, layers)]
        config: Config = merger.section(Config, all_layers, "")
        if not resolver.pending:
            return _Merged(config, merger, not_secret, variables)
        resolver.advance(variables | describe(config, absolute=False))


def _without_unnamed(layers: Sequence[Layer]) -> list[Layer]:
    """Leaves out a component that only has options, since a suggestion may yet name it, as SDPO does its teacher."""
    unnamed = []
    for kind in UNNAMED:
        sections = [layer.value[kind] for layer in layers if kind in layer.value]
        if all(isinstance(section, Mapping) and TYPE not in section for section in sections):
            unnamed.append(kind)
    return [_without(layer, unnamed) for layer in layers]


def _suggestions(config: Config) -> list[Layer]:
    """A layer for each component's `suggests`."""
    layers = [*_for_asynchronous_training(config), *suggestions(config.parts()).values()]
    if config.eval.tasks:  # A named set is a benchmark, whose score is of all its rows.
        layers.append(Layer({"eval": {"limit": 0}}))
    return layers


def _for_asynchronous_training(config: Config) -> list[Layer]:
    layers = []
    if config.trainer.asynchronous and not config.loss.corrects_mismatch:
        layers.append(Layer({"loss": {"mismatch": {"mode": "token_truncate"}}}))
    if config.trainer.asynchronous and not config.sampler.own_weights:  # It samples in a second thread.
        layers.append(Layer({"backend": {"compile": False}}, strict=False))
    return layers


def _without_default_limit(layer: Layer) -> Layer:
    """A stored run without named sets has the limit for held-out tasks, which must not cut a set that it now gains."""
    evaluation = layer.value.get("eval") if layer.stored else None
    if not evaluation or evaluation.get("tasks") or evaluation.get("limit") != Eval.limit:
        return layer
    return replace(layer, value={**layer.value, "eval": {k: value for k, value in evaluation.items() if k != "limit"}})


def _adapter_rate(config: Config, layers: Sequence[Layer]) -> list[Layer]:
    """A layer that raises the default learning rate for an adapter. One that the user chose stays."""
    choosing = [layer for layer in layers if _chooses_rate(layer)]
    has_adapter = config.model.has_adapter
    if not choosing:
        return [Layer({"trainer": {"lr": _default_rate(config.trainer.lr, has_adapter)}})] if has_adapter else []
    is_another_runs = choosing[-1].stored and choosing[-1].origin is None
    if not is_another_runs:
        return []
    # A run's config has a rate even if nobody chose it. That one follows an adapter that comes or goes.
    suggested = [value_at(layer.value, "trainer.lr") for layer in layers if layer.installed_algorithm]
    full_rate = next(filter(None, reversed(suggested)), Trainer.lr)
    had_adapter = any(value_at(choosing[-1].value, key) for key in ("model.adapter", "model.lora.rank"))
    if config.trainer.lr != _default_rate(full_rate, had_adapter):
        return []
    return [Layer({"trainer": {"lr": _default_rate(full_rate, has_adapter)}})]


def _default_rate(full_rate: float, has_adapter: bool) -> float:
    if not has_adapter:
        return full_rate
    return float(f"{ADAPTER_LR_FACTOR * full_rate:g}")  # 10 * 1e-6 is not quite 1e-5.


def _chooses_rate(layer: Layer) -> bool:
    if layer.installed_algorithm and "model" not in layer.value:  # Its rate is meant for full training.
        return False
    trainer = layer.value.get("trainer", {})
    return not isinstance(trainer, Mapping) or "lr" in trainer


def _without(layer: Layer, keys: Collection[str]) -> Layer:
    return replace(layer, value={key: value for key, value in layer.value.items() if key not in keys})


def _checked(merged: _Merged, stored: Layer | None) -> Config:
    if merged.merger.errors:
        raise merged.merger.errors[0]
    check_values(merged.config)
    described = describe(merged.variables) | describe(merged.config)
    refuse_secrets(described, merged.not_secret, stored.value if stored else {})
    merged.merger.resolver.report()
    for warning in merged.merger.warnings:
        logger.warning("%s", warning)
    return merged.config


def _default_backend() -> str:
    return "mlx" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "torch"


def _stored(resume: Any, run_dir: Any) -> Layer | None:
    """The config of the run that is resumed, if there is one."""
    if resume is not True or run_dir is None:
        return None
    folder = RunFolder(Path(str(run_dir)).expanduser())
    if not (folder.path / "config.yaml").is_file():
        return None
    folder.info()  # Refuses a newer format before its config is read.
    return stored_layer(folder)
