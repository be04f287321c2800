"""Reinforcement learning on language models, assembled from plugins.

The public names are those here, in `rlplug.toolkit` and in `rlplug.testing`.
"""

import os

from rlplug.api import configure, evaluate, evaluate_all, export, push, train
from rlplug.comparison.report import compare
from rlplug.config.registry import component
from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.benchmarks import Benchmark
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import Component
from rlplug.interfaces.compute import Backend, Model, Sampler
from rlplug.interfaces.episodes import Episode, EpisodeLimits
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.frozen import FrozenModel, Scores, TopK
from rlplug.interfaces.frozen_copy import FrozenCopy
from rlplug.interfaces.hookspecs import hookimpl
from rlplug.interfaces.images import Image
from rlplug.interfaces.learners import Critic, Policy
from rlplug.interfaces.loss_terms import KL
from rlplug.interfaces.methods import (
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
from rlplug.interfaces.networks import AdamW, Network, Objective, Optimizer, Tokenizer
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.queries import Distributions, Query
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.settings import Config
from rlplug.interfaces.teachers import Teacher
from rlplug.interfaces.types import (
    Array,
    Floats,
    Group,
    LossInputs,
    LossOutput,
    Message,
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
from rlplug.interfaces.update_rules import UpdateRule
from rlplug.runs.result import Result
from rlplug.runs.stored_run import StoredRun, load

# By default, a waiting thread of torch's OpenMP on Linux spins 300,000 times. On shared cores, that takes the time of
# the thread that it waits for. A short spin still spans the gap between two small operators.
# OpenMP reads this once, when anything first imports torch, so it cannot wait for the back end.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")

__all__ = [
    "KL",
    "AdamW",
    "Advantage",
    "Aggregation",
    "Array",
    "ArrayNamespace",
    "Backend",
    "Benchmark",
    "Component",
    "Config",
    "Critic",
    "Distributions",
    "Episode",
    "EpisodeLimits",
    "Floats",
    "FrozenCopy",
    "FrozenModel",
    "Generator",
    "Group",
    "Image",
    "Loss",
    "LossInputs",
    "LossOutput",
    "Message",
    "Model",
    "Needs",
    "Network",
    "Objective",
    "Optimizer",
    "PerTurn",
    "Policy",
    "Prepared",
    "Processor",
    "Prompt",
    "Query",
    "Request",
    "Result",
    "Reward",
    "RlplugError",
    "Runtime",
    "Sampler",
    "Sampling",
    "Scores",
    "Selector",
    "Split",
    "Stop",
    "StoredRun",
    "Task",
    "TaskSource",
    "Teacher",
    "Tokenizer",
    "TopK",
    "Tracker",
    "Turn",
    "UpdateRule",
    "compare",
    "component",
    "configure",
    "evaluate",
    "evaluate_all",
    "export",
    "hookimpl",
    "load",
    "option",
    "push",
    "train",
]
