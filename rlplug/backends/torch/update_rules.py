"""Optimisers of `torch.optim`: the built-in ones, and how any of them is stepped and saved."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlplug.interfaces.component import blame
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.update_rules import UpdateRule


def sgd(weights: Mapping[str, Tensor], settings: AdamW, momentum: float, nesterov: bool) -> torch.optim.SGD:
    return torch.optim.SGD(
        weights.values(), settings.lr, momentum, weight_decay=settings.weight_decay, nesterov=nesterov
    )


def muon(
    weights: Mapping[str, Tensor], settings: AdamW, momentum: float, nesterov: bool, ns_steps: int
) -> torch.optim.Muon:
    return torch.optim.Muon(
        weights.values(),
        settings.lr,
        settings.weight_decay,
        momentum,
        nesterov,
        ns_steps=ns_steps,
        adjust_lr_fn="match_rms_adamw",
    )


class RuleOptimizer:
    """The optimiser that a rule builds, over the weights that it takes."""

    def __init__(self, rule: UpdateRule, weights: Mapping[str, Tensor], settings: AdamW) -> None:
        self._rule = rule
        with blame(rule):
            self._optimizer: torch.optim.Optimizer = rule.on_torch(weights, settings)
            groups = self._optimizer.param_groups
            self._lr_ratios = [float(group["lr"]) / settings.lr if settings.lr else 1.0 for group in groups]
            names = {weight: name for name, weight in weights.items()}
            self._names = dict(enumerate(names[weight] for group in groups for weight in group["params"]))
            """By the numbers that the optimiser's `state_dict` gives the weights."""

    def step(self, lr: float) -> None:
        for group, ratio in zip(self._optimizer.param_groups, self._lr_ratios, strict=True):
            group["lr"] = lr * ratio
        with blame(self._rule):
            self._optimizer.step()

    def state(self) -> dict[str, Any]:
        """Some optimisers keep running values among their groups' options, so those are part of it."""
        saved = self._optimizer.state_dict()
        groups = [
            {key: x for key, x in group.items() if not (key == "params" or callable(x) or isinstance(x, torch.dtype))}
            for group in saved["param_groups"]
        ]
        return {"weights": {self._names.get(key, key): x for key, x in saved["state"].items()}, "groups": groups}

    def load_state(self, state: Mapping[str, Any]) -> None:
        numbers = {name: number for number, name in self._names.items()}
        weights = {numbers.get(name, name): own for name, own in state["weights"].items()}
        groups = zip(self._optimizer.state_dict()["param_groups"], state["groups"], strict=True)
        self._optimizer.load_state_dict({"state": weights, "param_groups": [new | saved for new, saved in groups]})
