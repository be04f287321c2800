"""Registers the back ends and the language model."""

from rlplug import Backend, Model, hookimpl
from rlplug.backends.causal_lm import CausalLM
from rlplug.backends.frameworks import Torch


@hookimpl
def rlplug_backends() -> dict[str, type[Backend]]:
    return {"torch": Torch}


@hookimpl
def rlplug_models() -> dict[str, type[Model]]:
    return {"causal_lm": CausalLM}
