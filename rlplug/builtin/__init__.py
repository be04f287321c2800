"""Registers the built-in components by name. They use the same hooks and the same public API as any plugin."""

from importlib.resources import files
from pathlib import Path

import rlplug
from rlplug import hookimpl
from rlplug.builtin.advantages.blend import Blend
from rlplug.builtin.advantages.distill import Distill
from rlplug.builtin.advantages.entropy_weighted import EntropyWeighted
from rlplug.builtin.advantages.gae import GAE
from rlplug.builtin.advantages.gdpo import GDPO
from rlplug.builtin.advantages.grpo import GRPO, DrGRPO
from rlplug.builtin.advantages.kl_shaped import KLShaped
from rlplug.builtin.advantages.maxrl import MaxRL
from rlplug.builtin.advantages.none import NoAdvantage
from rlplug.builtin.advantages.reinforce import Reinforce, ReinforcePlusPlus
from rlplug.builtin.advantages.remax import ReMax
from rlplug.builtin.advantages.rloo import RLOO
from rlplug.builtin.advantages.scaled import Scaled
from rlplug.builtin.generators.given import Given, Pairs
from rlplug.builtin.generators.replay import Replay
from rlplug.builtin.generators.sample import Sample
from rlplug.builtin.losses.cispo import CISPO
from rlplug.builtin.losses.clipped import Clipped
from rlplug.builtin.losses.dpo import DPO
from rlplug.builtin.losses.gkd import GKD
from rlplug.builtin.losses.gspo import GSPO
from rlplug.builtin.losses.importance import ImportanceSampling
from rlplug.builtin.losses.reinforce import PolicyGradient
from rlplug.builtin.losses.sapo import SAPO
from rlplug.builtin.losses.sft import SFT
from rlplug.builtin.processors.bias import Ban, Bias
from rlplug.builtin.processors.choice import Choice
from rlplug.builtin.rewards.countdown import CountdownReward
from rlplug.builtin.rewards.exact import Exact
from rlplug.builtin.rewards.format import Format
from rlplug.builtin.rewards.keyword import Keyword
from rlplug.builtin.rewards.length import Length, Words
from rlplug.builtin.rewards.math import Math
from rlplug.builtin.rewards.python import Python
from rlplug.builtin.rewards.remote import Remote
from rlplug.builtin.samplers import Coarse, Local
from rlplug.builtin.selectors.all import All
from rlplug.builtin.selectors.curriculum import Curriculum
from rlplug.builtin.selectors.informative import Informative
from rlplug.builtin.selectors.recent import Recent
from rlplug.builtin.tasks.arithmetic import Arithmetic
from rlplug.builtin.tasks.colors import Colors
from rlplug.builtin.tasks.countdown import Countdown
from rlplug.builtin.tasks.datasets import GSM8K, MATH
from rlplug.builtin.tasks.file import File
from rlplug.builtin.tasks.mix import Mix
from rlplug.builtin.tasks.rows import Rows
from rlplug.builtin.trackers.mlflow import MLflow
from rlplug.builtin.trackers.none import NoTracker
from rlplug.builtin.trackers.tensorboard import TensorBoard
from rlplug.builtin.trackers.wandb import WandB


@hookimpl
def rlplug_generators() -> dict[str, type[rlplug.Generator]]:
    return {"sample": Sample, "replay": Replay, "given": Given, "pairs": Pairs}


@hookimpl
def rlplug_rewards() -> dict[str, type[rlplug.Reward]]:
    return {
        "exact": Exact,
        "math": Math,
        "python": Python,
        "format": Format,
        "length": Length,
        "words": Words,
        "keyword": Keyword,
        "remote": Remote,
        "countdown": CountdownReward,
    }


@hookimpl
def rlplug_advantages() -> dict[str, type[rlplug.Advantage]]:
    return {
        "grpo": GRPO,
        "dr_grpo": DrGRPO,
        "rloo": RLOO,
        "reinforce": Reinforce,
        "reinforce_pp": ReinforcePlusPlus,
        "remax": ReMax,
        "maxrl": MaxRL,
        "gdpo": GDPO,
        "gae": GAE,
        "entropy_weighted": EntropyWeighted,
        "kl_shaped": KLShaped,
        "scaled": Scaled,
        "blend": Blend,
        "distill": Distill,
        "none": NoAdvantage,
    }


@hookimpl
def rlplug_losses() -> dict[str, type[rlplug.Loss]]:
    return {
        "clipped": Clipped,
        "gspo": GSPO,
        "cispo": CISPO,
        "sapo": SAPO,
        "reinforce": PolicyGradient,
        "importance_sampling": ImportanceSampling,
        "sft": SFT,
        "dpo": DPO,
        "gkd": GKD,
    }


@hookimpl
def rlplug_selectors() -> dict[str, type[rlplug.Selector]]:
    return {"all": All, "recent": Recent, "informative": Informative, "curriculum": Curriculum}


@hookimpl
def rlplug_tasks() -> dict[str, type[rlplug.TaskSource]]:
    return {
        "arithmetic": Arithmetic,
        "colors": Colors,
        "gsm8k": GSM8K,
        "math": MATH,
        "file": File,
        "rows": Rows,
        "mix": Mix,
        "countdown": Countdown,
    }


@hookimpl
def rlplug_samplers() -> dict[str, type[rlplug.Sampler]]:
    return {"local": Local, "coarse": Coarse}


@hookimpl
def rlplug_processors() -> dict[str, type[rlplug.Processor]]:
    return {"ban": Ban, "bias": Bias, "choice": Choice}


@hookimpl
def rlplug_trackers() -> dict[str, type[rlplug.Tracker]]:
    return {"none": NoTracker, "wandb": WandB, "tensorboard": TensorBoard, "mlflow": MLflow}


@hookimpl
def rlplug_presets() -> Path:
    return Path(str(files("rlplug.conf")))
