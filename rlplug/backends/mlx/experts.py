"""A mixture of experts in an mlx-lm model: its routers, and the routes that they choose."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from rlplug.backends.mlx.modules import extend
from rlplug.backends.routing import expert_codes

Choices = list[tuple[int, mx.array]]
"""For each layer, how many experts it has, and those that each token of a pass went to."""


def routers(model: Any) -> dict[str, Any]:
    """The modules that stand beside experts and choose among them, by name."""
    modules, found = dict(model.named_modules()), dict[str, Any]()
    for name, module in modules.items():
        if isinstance(module, SwitchGLU | SwitchMLP):
            block = name.removesuffix(".switch_glu").rpartition(".")[0]
            found |= {path: modules[path] for path in (f"{block}.gate", f"{block}.router") if path in modules}
    return found


def router_parts(model: Any) -> set[str]:
    """The names of the routers and of the modules in them."""
    return {
        f"{name}.{part}".rstrip(".") for name, router in routers(model).items() for part, _ in router.named_modules()
    }


def compute_experts_in_float32(model: Any) -> None:
    """On a CPU, MLX multiplies by experts in no other type."""
    for module in model.modules():
        if isinstance(module, SwitchGLU | SwitchMLP):
            extend(module, _InFloat32)


class RouteLog:
    """Which experts the model's last pass chose."""

    def __init__(self, model: Any) -> None:
        self._layers = [module for module in model.modules() if isinstance(module, SwitchGLU | SwitchMLP)]
        for layer in self._layers:
            extend(layer, _Watched, count=next(len(part.weight) for part in layer.modules() if "weight" in part))

    def __bool__(self) -> bool:
        """Whether the model has experts."""
        return bool(self._layers)

    def take(self) -> Choices:
        """Not yet evaluated. It is empty for a dense model."""
        chosen = [(layer, vars(layer).pop("chosen", None)) for layer in self._layers]
        return [(layer.count, indices) for layer, indices in chosen if indices is not None]


def routes_of(choices: Choices) -> mx.array:
    """The route of each token of a pass, row after row."""
    codes = [mx.array(expert_codes(layer, count))[chosen].sum(-1) for layer, (count, chosen) in enumerate(choices)]
    return mx.stack([code.flatten() for code in codes]).sum(0)


class SampledRoutes:
    """Of completions as they grow on the plain path."""

    def __init__(self, log: RouteLog, count: int) -> None:
        self._log = log
        self.routes: list[list[int]] = [[] for _ in range(count)]

    def note(self, completions: Sequence[int], rows: Sequence[int]) -> None:
        """After a pass in which each of `completions` read one token, in its row of the batch."""
        if choices := self._log.take():
            routes = np.array(routes_of(choices))
            for completion, route in zip(completions, routes[list(rows)], strict=True):
                self.routes[completion].append(int(route))


class _Watched(nn.Module):
    def __call__(self, x: mx.array, indices: mx.array, *args: Any, **kwargs: Any) -> Any:
        object.__setattr__(self, "chosen", indices)  # Not as one of the module's parameters.
        return super().__call__(x, indices, *args, **kwargs)


class _InFloat32(nn.Module):
    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(x.astype(mx.float32), *args, **kwargs).astype(x.dtype)
