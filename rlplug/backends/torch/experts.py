"""Mixtures of experts: their frozen weights under an adapter, their routers, and the routes that tokens take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlplug.backends.routing import expert_codes
from rlplug.backends.torch.kernels.grouped import grouped_linear


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that hold a layer's experts in 3-D weights, by name."""
    named = ((name, module) for name, module in model.named_modules() if name.endswith(".experts"))
    return {name: module for name, module in named if isinstance(module, Experts) or hasattr(module, "is_transposed")}


def routers(model: nn.Module) -> dict[str, Any]:
    parents = {name: dict(x.named_children()) for name, x in model.named_modules() if hasattr(x, "experts")}
    return {f"{name}.{key}": x[key] for name, x in parents.items() for key in ("gate", "router") if key in x}


@dataclass(frozen=True)
class Assignment:
    """Of rows that are sorted by expert."""

    experts: Tensor
    ends: Tensor
    """One past each expert's last row."""


class GroupedLinear(nn.Module):
    """A frozen linear layer for each expert."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, transposed: bool) -> None:
        super().__init__()
        self.weight, self.bias, self.transposed = weight, bias, transposed
        self.num_experts, self.out_features, self.in_features = (weight.mT if transposed else weight).shape

    def forward(self, rows: Tensor, assignment: Assignment) -> Tensor:
        def product(rows: Tensor) -> Tensor:
            return grouped_linear(rows, self.matrices().to(rows.dtype), assignment.ends)

        # Kept for the backward pass, the dequantised weights would undo the saving.
        recompute = hasattr(self.weight, "quant_state") and rows.requires_grad
        output: Tensor = checkpoint(product, rows, use_reentrant=False) if recompute else product(rows)
        return output if self.bias is None else output + self.bias[assignment.experts]

    def matrices(self) -> Tensor:
        """[experts, outputs, inputs]"""
        if (state := getattr(self.weight, "quant_state", None)) is None:
            return self.weight.mT if self.transposed else self.weight
        from bitsandbytes.functional import dequantize_4bit

        values: Tensor = dequantize_4bit(self.weight.data, state)
        return values.view(self.num_experts, self.out_features, self.in_features)

    def quantise(self, device: torch.device) -> None:
        """To NF4, as bitsandbytes does for `nn.Linear`, the only layer that it knows."""
        from bitsandbytes.functional import quantize_4bit

        packed, state = quantize_4bit(self.matrices().detach().flatten(0, 1).contiguous().to(device), quant_type="nf4")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.weight.quant_state = state  # type: ignore[attr-defined]


class Experts(nn.Module):
    """transformers' experts, with each fused weight as a layer that can be quantised and adapted."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, self.num_experts = own, own.num_experts
        self.projections = "gate_up_proj" if own.has_gate else "up_proj", "down_proj"
        for name in self.projections:
            weight, bias = getattr(own, name), getattr(own, f"{name}_bias", None)
            self.add_module(name, GroupedLinear(weight, bias, own.is_transposed))

    @staticmethod
    def take_over(own: Any) -> "Experts | None":
        """None unless it reproduces their own forward pass. Otherwise `own` gives up its weights."""
        if not (ours := Experts(own))._matches():
            return None
        for name, _ in list(own.named_parameters(recurse=False)):
            setattr(own, name, None)
        return ours

    def give_back(self) -> nn.Module:
        for name in self.projections:
            layer = self.get_submodule(name)
            assert isinstance(layer, GroupedLinear)
            matrices = layer.matrices().float()
            setattr(self.own, name, nn.Parameter((matrices.mT if layer.transposed else matrices).contiguous()))
            if layer.bias is not None:
                setattr(self.own, f"{name}_bias", layer.bias)
        own: nn.Module = self.own
        return own

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """From [tokens, width], and each token's experts with their weights."""
        device, (first, second) = hidden.device.type, map(self.get_submodule, self.projections)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(1, self.num_experts + 1, device=hidden.device), out_int32=True)
        assignment = Assignment(experts, ends)
        inner = first(hidden.to(dtype).index_select(0, order // chosen.shape[1]), assignment)
        inner = self.own._apply_gate(inner) if self.own.has_gate else self.own.act_fn(inner)
        outputs: Tensor = second(inner.to(dtype), assignment).index_select(0, order.argsort())
        return (outputs.view(*chosen.shape, -1).float() * weights[..., None]).sum(1).to(hidden.dtype)

    @torch.no_grad()
    def _matches(self) -> bool:
        first: Any = self.get_submodule(self.projections[0])
        like = {"dtype": first.weight.dtype, "device": first.weight.device}
        hidden = torch.arange(3 * first.in_features).sin().view(3, -1).to(**like)
        chosen = torch.tensor([[0, 1], [1, 0], [self.num_experts - 1, 0]], device=like["device"])
        weights = torch.tensor([[0.7, 0.3]] * 3).to(**like)
        ours, theirs = (module(hidden, chosen, weights).float() for module in (self, self.own))
        return bool((ours - theirs).norm() <= (1e-3 if like["dtype"] == torch.float32 else 0.05) * theirs.norm())


@contextmanager
def recording_routes(layers: Sequence[Any]) -> Iterator[Callable[[], Tensor]]:
    """Gives a function that returns each token's route in the last forward pass. See `backends/routing.py`."""
    codes: dict[int, Tensor] = {}

    def note(layer: int, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        chosen = [*args, *kwargs.values()][1]
        codes[layer] = _codes(layer, module.num_experts, chosen.device)[chosen].sum(-1)

    with ExitStack() as hooks:
        for layer, module in enumerate(layers):
            hooks.enter_context(module.register_forward_pre_hook(partial(note, layer), with_kwargs=True))
        yield lambda: torch.stack(list(codes.values())).sum(0)


@cache
@torch.inference_mode(False)
def _codes(layer: int, experts: int, device: torch.device) -> Tensor:
    return torch.as_tensor(expert_codes(layer, experts), device=device)
