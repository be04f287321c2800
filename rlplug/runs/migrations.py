"""Brings what an earlier release stored up to date, as it is opened. No other module knows of versions.

The stored files are left as they are. A resumed run adds files of today's format, so one folder may hold several.

| Format | Commit | Change |
|---|---|---|
| 1 | 94d89b6 | |
| 2 | 2f0e424 | `run.json` has `sources`. Towers are not loaded, and LoRA adapts experts |
| 3 | 41c6e63 | Tasks are in `tasks.jsonl`, and not in each line of a rollout |
| 4 | | The `REMOVED_OPTIONS` are gone. A checkpoint states its own format. Rows are held out by a hash |
| | | `eval.pass_reward` is null by default, and 1 is a threshold. `run.json` has `validation_prefixes` |

A *tower* is a multimodal model's encoder for images or audio. A *router* chooses the experts in a mixture of experts.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
from safetensors.numpy import load_file, save_file

from rlplug.interfaces.methods import Split
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import Eval
from rlplug.interfaces.types import Floats, Prompt, Task
from rlplug.runs.safetensors_bytes import copy_tensors, read_metadata, stored_tensors

FORMAT = 4
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Splitter: TypeAlias = Callable[[Sequence[Task], float, int, bool], Split]
"""Takes tasks, and their source's `eval_fraction`, `seed` and `shuffle`."""

REMOVED_OPTIONS: dict[str, Any] = {
    "reader_version": 2,
    "layout_version": 2,
    "adapter_tokenizer": True,
    "count_unscored": True,
    "lockstep": False,
}
"""Options that stored configs may hold, each with the value that today's code behaves like."""


# run.json and config.yaml


def upgrade_info(info: dict[str, Any]) -> dict[str, Any]:
    """The content of `run.json` with all of today's keys. Its "format" stays the stored one."""
    info = dict(info)
    if "surroundings" in info:
        info["dependency_hashes"] = info.pop("surroundings")
    for key in ("sources", "lineage", "packages_of", "dependency_hashes", "memory_plan", "starting_states"):
        info.setdefault(key, {})
    info.setdefault("accepted_changes", [])
    info.setdefault("changes", [])
    info.setdefault("split", "permutation" if info["format"] < 4 else "hash")
    info.setdefault("validation_prefixes", ["eval/"])  # Earlier, all evaluation sets chose the best checkpoint.
    return info


def upgrade_config(config: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    """The changes to `config.yaml` that need no component's class. `upgrade_options` makes the others."""
    # A checkpoint holds the state of one optimiser, and before there was a choice, that was AdamW.
    config = config | {"trainer": {"optimizer": {"type": "adamw"}} | config["trainer"], "fork": config.get("fork")}
    model = config["model"]
    if "layout_version" in model:  # Formats 2 and 3.
        config = _without_default_judge_key(config)
    config = _without_unread_advantage(config)
    if "lora" in model and "adapter_fits" not in model:
        model = _upgrade_adapter_options(model)
        config = config | {"model": model}
    has_first_layout = model.get("layout_version") == 1 or ("lora" in model and "router" not in model)
    if has_first_layout and _adapts_a_router(run_dir):
        # LoRA took every linear layer, and in some models the router is one. Today that has to be asked for.
        return config | {"model": model | {"router": "trained"}}
    return config


def _upgrade_adapter_options(model: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, `lora.scale` was stored even where nothing used it, and any adapter's base was accepted."""
    lora = model["lora"]
    if not lora["rank"]:  # So that a run which starts from this config and adds a rank gets today's defaults.
        lora = lora | {"scale": None, "layers": 0}
    elif lora.get("alpha"):
        lora = lora | {"scale": None}
    upgraded = model | {"lora": lora}
    if model.get("adapter"):
        upgraded["adapter_fits"] = True
    return upgraded


def _without_unread_advantage(config: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, a run could have an advantage estimator that its loss ignored. Today that is refused."""
    accepted_by = {"sft": ["none"], "gkd": ["none"], "dpo": ["none", "grpo"], "listwise": ["none", "grpo", "dr_grpo"]}
    accepted = accepted_by.get(config["loss"]["type"])
    if accepted is None or config["advantage"]["type"] in accepted:
        return config
    return config | {"advantage": {"type": "none"}}


def _without_default_judge_key(value: Any) -> Any:
    """A judge stored OPENAI_API_KEY as its default. Today that would permit sending the key to any host."""
    if not isinstance(value, dict):
        return value
    if value.get("type") == "judge" and value.get("key_variable") == "OPENAI_API_KEY":
        value = value | {"key_variable": None}
    return {name: _without_default_judge_key(item) for name, item in value.items()}


def _adapts_a_router(run_dir: Path) -> bool:
    for file in run_dir.glob("checkpoints/step-*/policies/*/weights.safetensors"):
        # Only the start of the file is searched, which has the names. It may be damaged, so it is not parsed.
        with file.open("rb") as stream:
            if re.search(rb'\.(gate|router|router\.layer|router\.proj)\.lora_A"', stream.read(2**22)):
                return True
    return False


def upgrade_options(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """One section of a stored config, as today's `cls` takes it.

    An option that was added since gets today's default, unless a plugin's class lists it in `stored_defaults`.
    """
    options: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        options.update(vars(base).get("stored_defaults", {}))
    for name, value in stored.items():
        if not _is_removed(cls, name):
            options[name] = value
    # In configs that have `lockstep`, `generator.threads=true` allowed threads only while a call waits. Today it
    # declares the code thread-safe, which such a run never claimed, so it is turned off.
    if "lockstep" in stored and _is_removed(cls, "lockstep") and "threads" in options:
        options["threads"] = False
    if cls is Eval and "top_p" not in stored:  # Before format 4.
        return _without_default_pass_reward(options)
    return options


def _without_default_pass_reward(section: dict[str, Any]) -> dict[str, Any]:
    """`eval.pass_reward=1` meant that the option was not set. Under another value, a set's own 1 stays a threshold."""
    if section.get("pass_reward") != 1:
        return section
    sets = {}
    for name, own in section.get("sets", {}).items():
        sets[name] = own | {"pass_reward": None} if own.get("pass_reward") == 1 else own
    return section | {"pass_reward": None, "sets": sets}


def lost_options(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The removed options in one section of a stored config that made its run behave otherwise than today's code."""
    return {name: value for name, value in stored.items() if _is_removed(cls, name) and value != REMOVED_OPTIONS[name]}


def _is_removed(cls: type, name: str) -> bool:
    """Whether `name` is a removed option. It is not if `cls`, such as a plugin's class, still has one of that name."""
    return name in REMOVED_OPTIONS and name not in {option.name for option in fields(cls)}


# Held-out rows


def earlier_splitter(info: Mapping[str, Any]) -> Splitter | None:
    """How the run of this `run.json` held rows out, unless a new run does so in the same way."""
    return _split_by_permutation if info["split"] == "permutation" else None


def _split_by_permutation(tasks: Sequence[Task], fraction: float, seed: int, shuffle: bool) -> Split:
    """Holds out the last of the distinct prompts, at least one, after shuffling them."""
    keys = [repr(task.prompt or task.completions or task.prompt) for task in tasks]
    prompts = list(dict.fromkeys(keys))
    if shuffle:
        prompts = [prompts[index] for index in np.random.default_rng(seed).permutation(len(prompts))]
    count = min(max(round(len(prompts) * fraction), 1), len(prompts) - 1)
    ranks = {prompt: rank for rank, prompt in enumerate(prompts[len(prompts) - count :])}
    train = [task for task, key in zip(tasks, keys, strict=True) if key not in ranks]
    held_out = sorted((ranks[key], index) for index, key in enumerate(keys) if key in ranks)
    return Split(train, [tasks[index] for _, index in held_out], shuffled=shuffle)


# Records


def inline_task(named: dict[str, Any]) -> dict[str, Any] | None:
    """The "task" of a rollout's line if it is the whole task, and None if it refers to `tasks.jsonl`."""
    return None if "key" in named else named


def was_at_fault(record: Mapping[str, Any]) -> bool:
    """`Turn.at_fault` of a rollout's line. Before format 4 it shows only as a note of a failure beside a reward."""
    if "at_fault" in record:
        return bool(record["at_fault"])
    has_failed = any(key.rpartition("/")[2] == "failure" for key in record["info"])
    return has_failed and record["correct"] is False and not record["reward_failed"]


def changed_prompts(
    info: Mapping[str, Any], config: Mapping[str, Any], records: Iterable[dict[str, Any]], tokenizer: Tokenizer
) -> list[str]:
    """Returns a phrase if today's code tokenises one of a run's recorded prompts differently, and else nothing.

    Format 1 gave messages to the chat template unchecked and ignored an adapter's tokenizer, and until format 4 options
    could ask for the same.
    """
    model = config["model"]
    if info["format"] == FORMAT or (model.get("check_prompts") and model.get("adapter_tokenizer")):
        return []
    for record in records:
        if record["parent"] is not None:
            continue
        prompt = record["task"]["prompt"]
        if tokenizer.encode(prompt, **config["task"]["chat_template_kwargs"]) == record["prompt_ids"]:
            continue
        # Other generators may add to a task's prompt, so for them other ids prove nothing.
        if config["generator"]["type"] == "sample" or _may_be_read_differently(prompt, model, tokenizer):
            return [f"the prompts (that of task {record['task']['id']} now has other tokens)"]
    return []


def _may_be_read_differently(prompt: Prompt, model: Mapping[str, Any], tokenizer: Tokenizer) -> bool:
    """Whether a prompt has a known cause: an ignored adapter's tokenizer, content in parts, or a control token."""
    if model.get("adapter") and not model.get("adapter_tokenizer"):
        return True
    if isinstance(prompt, str):
        return False
    for message in prompt:
        content = message.get("content") or ""
        if not isinstance(content, str) or tokenizer.quote(content) != content:
            return True
    return False


def upgrade_tracker_files(run_dir: Path, metrics: Sequence[Mapping[str, float]]) -> None:
    """Before a run resumes, writes the W&B tracker's row counter if it is missing.

    Format 1 had no counter, and logged a row for each step.
    """
    folder = run_dir / "wandb"
    if (folder / "run-id").is_file() and not (folder / "next-row").exists() and metrics:
        (folder / "next-row").write_text(str(int(metrics[-1]["step"]) + 1), encoding="utf-8")


# Checkpoints


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """The JSON of a checkpoint's `state.json`, before its tagged values are decoded."""
    state = {"format": 3, **state}  # Checkpoints before format 4 do not state theirs.
    if "unreported" in state:
        state["pending"] = state.pop("unreported")
    return state


@contextmanager
def upgraded_weights(folder: Path, state: Mapping[str, Any], wanted: Shapes | None, moments: bool) -> Iterator[Path]:
    """A folder with one network's stored weights, under the names of the `wanted` ones.

    That is `folder` itself, unless the run began in format 1 and its model has a tower or experts. Then it is a
    temporary copy, which has the optimiser's state only if `moments` are asked for. `state` is the checkpoint's.
    """
    if state["format"] == FORMAT or wanted is None:
        yield folder
        return
    stored = stored_tensors(_tensor_files(folder, "weights"))
    new_names = _new_names(stored, wanted)
    missing = {name: shape for name, shape in wanted.items() if name not in new_names.values()}
    adapters = _new_adapters(missing)
    if not adapters and all(new == old for old, new in new_names.items()):
        yield folder
        return

    def rename_moment(name: str) -> str | None:
        weight, _, moment = name.rpartition(".")
        new = new_names.get(weight, weight)
        return None if new is None else f"{new}.{moment}"

    # Beside the checkpoint if possible, since the system's temporary folder may be too small for a model.
    run_dir = folder.parents[3]  # `folder` is RUN/checkpoints/STEP/policies/NAME, or a critic's.
    with TemporaryDirectory(prefix=".upgrade-", dir=run_dir if os.access(run_dir, os.W_OK) else None) as scratch:
        _copy_renamed(folder, Path(scratch), "weights", new_names.get, adapters)
        if moments:
            _copy_renamed(folder, Path(scratch), "optimizer", rename_moment, _new_moments(folder, adapters))
        yield Path(scratch)


def _new_names(stored: Iterable[str], wanted: Shapes) -> dict[str, str | None]:
    """Today's name for each stored weight, or None for a tower's, which text never reached.

    Format 1 loaded some models with their tower, and others as a language model apart from it.
    """
    nested = {name.replace("language_model.", "", 1): name for name in wanted if ".language_model." in name}
    names: dict[str, str | None] = {}
    for name in stored:
        if name in wanted:
            names[name] = name
        elif name in nested:
            names[name] = nested[name]
        elif nested and "language_model." not in name:
            names[name] = None
        else:
            names[name] = name  # Unknown, so loading it reports the mismatch.
    return names


def _new_adapters(missing: Shapes) -> dict[str, Floats]:
    """LoRA matrices for the layers that format 1 did not adapt. B is zero, so the policy stays the same."""
    adapters: dict[str, Floats] = {}
    for name, shape in missing.items():
        if name.endswith(".lora_A"):
            uniform = np.random.default_rng(derive(name)).uniform(-1, 1, shape)
            adapters[name] = (uniform / np.sqrt(shape[-1])).astype(np.float32)
        elif name.endswith(".lora_B"):
            adapters[name] = np.zeros(shape, np.float32)
    return adapters


def _new_moments(folder: Path, adapters: Mapping[str, Floats]) -> dict[str, Floats]:
    """AdamW's state for new adapters: `.m` is the first moment, and `.v` the second.

    `.v` starts at the mean of the stored adapters' and not at zero. The run is past the steps that bias correction
    covers, so zero would make the updates too large.
    """
    if not adapters:
        return {}
    stored = [item for file in _tensor_files(folder, "optimizer") for item in load_file(file).items()]
    typical = {}
    for matrix in ("lora_A", "lora_B"):
        means = [values.mean() for name, values in stored if name.endswith(f".{matrix}.v") and values.size]
        typical[matrix] = np.mean(means) if means else 0.0
    moments = {}
    for name, values in adapters.items():
        moments[f"{name}.m"] = np.zeros_like(values)
        moments[f"{name}.v"] = np.full_like(values, typical[name.rpartition(".")[2]])
    return moments


def _copy_renamed(
    source: Path, target: Path, kind: str, rename: Callable[[str], str | None], added: Mapping[str, Floats]
) -> None:
    """Copies the files of a `kind`, "weights" or "optimizer", with the `added` tensors. `rename` gives None to drop
    one.
    """
    for file in _tensor_files(source, kind):
        metadata = read_metadata(file)
        # Two metadata entries are JSON objects with names as keys, which are renamed too: torch's sharding by tensor,
        # and the optimiser's "behind" by weight. `rename` expects a moment's name there, hence the suffix.
        for key, suffix in (("DCP_SHARDING_INFO", ""), ("behind", ".m")):
            if key in metadata:
                renamed = {rename(name + suffix): value for name, value in json.loads(metadata[key]).items()}
                kept = {name.removesuffix(suffix): value for name, value in renamed.items() if name is not None}
                metadata[key] = json.dumps(kept)
        tensors = {}
        for name, tensor in stored_tensors([file]).items():
            new_name = rename(name)
            if new_name is not None:
                tensors[new_name] = tensor
        if added and file.parent == source:
            save_file(dict(added), target / "added")
            tensors |= stored_tensors([target / "added"])
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        copy_tensors(tensors, copy, metadata)


def _tensor_files(folder: Path, kind: str) -> list[Path]:
    return [folder / f"{kind}.safetensors", *sorted((folder / kind).glob("*.safetensors"))]
