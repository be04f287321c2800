"""Reinforcement learning on language models, assembled from plugins. Only the names here are public."""

from rlplug.api import compare, configure, evaluate, export, train
from rlplug.arrays import Namespace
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
from rlplug.errors import RlplugError, unknown
from rlplug.extraction import boxed_answer, tagged_answer
from rlplug.hookspecs import hookimpl
from rlplug.learners import Critic, Policy
from rlplug.options import Component, option
from rlplug.paths import existing_path
from rlplug.registry import component
from rlplug.rewarding import name_tasks
from rlplug.rows import Row, file_rows, hub_rows
from rlplug.runs.records import read_rollouts
from rlplug.runs.result import Result
from rlplug.runtime import Runtime
from rlplug.terms import KL, KLTerm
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
from rlplug.worker import Worker, WorkerError, explain, load_target

__all__ = [
    "KL",
    "AdamW",
    "Advantage",
    "Aggregation",
    "Array",
    "Backend",
    "Component",
    "Config",
    "Critic",
    "Floats",
    "Generator",
    "Group",
    "KLTerm",
    "Loss",
    "LossInputs",
    "LossOutput",
    "Model",
    "Namespace",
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
    "Row",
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
    "Worker",
    "WorkerError",
    "boxed_answer",
    "compare",
    "component",
    "configure",
    "evaluate",
    "existing_path",
    "explain",
    "export",
    "file_rows",
    "hookimpl",
    "hub_rows",
    "load_target",
    "name_tasks",
    "option",
    "read_rollouts",
    "tagged_answer",
    "train",
    "unknown",
]
