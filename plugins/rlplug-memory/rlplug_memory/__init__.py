"""Memory reinforcement learning: a model that sees one query at a time learns what to keep of the conversation."""

from pathlib import Path

import rlplug
from rlplug_memory.advantage import MemoryCritic
from rlplug_memory.conversations import Conversations
from rlplug_memory.generator import Memory
from rlplug_memory.model import Reactive
from rlplug_memory.recall import Recall
from rlplug_memory.reward import Similarity


@rlplug.hookimpl
def rlplug_models() -> dict[str, type[rlplug.Model]]:
    return {"reactive": Reactive}


@rlplug.hookimpl
def rlplug_generators() -> dict[str, type[rlplug.Generator]]:
    return {"memory": Memory}


@rlplug.hookimpl
def rlplug_rewards() -> dict[str, type[rlplug.Reward]]:
    return {"memory_similarity": Similarity}


@rlplug.hookimpl
def rlplug_advantages() -> dict[str, type[rlplug.Advantage]]:
    return {"memory_critic": MemoryCritic}


@rlplug.hookimpl
def rlplug_tasks() -> dict[str, type[rlplug.TaskSource]]:
    return {"recall": Recall, "conversations": Conversations}


@rlplug.hookimpl
def rlplug_presets() -> Path:
    return Path(__file__).with_name("presets")
