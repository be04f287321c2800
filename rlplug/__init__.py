"""Reinforcement learning on language models, assembled from plugins.

The public names are those here, in `rlplug.toolkit` and in `rlplug.testing`.
"""

from rlplug.api import compare, configure, evaluate, export, train
from rlplug.arrays import ArrayNamespace
from rlplug.components import (
    Advantage,
    Aggregation,
    Generator,
    Loss,
    Reward,
    Selector,
    Split,
    TaskSource,
    Tracker,
)
from rlplug.config.schema import Config
from rlplug.engine import AdamW, Backend, Model, Network, Objective, Optimizer, Sampler, Tokenizer
from rlplug.errors import RlplugError
from rlplug.hookspecs import hookimpl
from rlplug.learners import Critic, Policy
from rlplug.options import Component, option
from rlplug.registry import component
from rlplug.runs.result import Result
from rlplug.runtime import Runtime
from rlplug.terms import KL
from rlplug.types import (
    Array,
    Floats,
    Group,
    LossInputs,
    LossOutput,
    Needs,
    PerTurn,
    Prepared,
    Prompt,
    Request,
    Sampling,
    Stop,
    Task,
    Turn,
)

__all__ = [
    "KL",
    "AdamW",
    "Advantage",
    "Aggregation",
    "Array",
    "ArrayNamespace",
    "Backend",
    "Component",
    "Config",
    "Critic",
    "Floats",
    "Generator",
    "Group",
    "Loss",
    "LossInputs",
    "LossOutput",
    "Model",
    "Needs",
    "Network",
    "Objective",
    "Optimizer",
    "PerTurn",
    "Policy",
    "Prepared",
    "Prompt",
    "Request",
    "Result",
    "Reward",
    "RlplugError",
    "Runtime",
    "Sampler",
    "Sampling",
    "Selector",
    "Split",
    "Stop",
    "Task",
    "TaskSource",
    "Tokenizer",
    "Tracker",
    "Turn",
    "compare",
    "component",
    "configure",
    "evaluate",
    "export",
    "hookimpl",
    "option",
    "train",
]
