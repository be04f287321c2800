"""SGD and Muon as components. Each framework's `update_rules` module builds them, and is imported on first use."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlplug.backends.lora import block_of
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.settings import Config, Trainer
from rlplug.interfaces.update_rules import OnlyAdamW, UpdateRule

logger = logging.getLogger(__name__)
LOWEST_USUAL_SGD_LR = 1e-4


@dataclass(kw_only=True)
class SGD(UpdateRule):
    """Stochastic gradient descent. Without momentum it keeps no state. It needs a far higher rate than AdamW.

    Weight decay is added to the gradient, and is not decoupled as in AdamW.
    """

    elementwise = True  # Each element is updated independently, so the rule works with `backend.shard`.

    momentum: float = option(0.0, at_least=0, below=1)
    nesterov: bool = False

    def check(self, config: Config) -> None:
        if self.nesterov and not self.momentum:
            raise RlplugError("trainer.optimizer.nesterov needs a trainer.optimizer.momentum above 0.")
        if 0 < config.trainer.lr < LOWEST_USUAL_SGD_LR:
            logger.warning(
                "trainer.lr=%g suits AdamW. SGD does not normalise the gradient, and will hardly move the weights. "
                "Try 0.01 or more.",
                config.trainer.lr,
            )

    def on_torch(self, weights: Mapping[str, Any], settings: AdamW) -> Any:
        from rlplug.backends.torch.update_rules import sgd

        return sgd(weights, settings, self.momentum, self.nesterov)

    def on_mlx(self, settings: AdamW) -> Any:
        from rlplug.backends.mlx.update_rules import SGD

        return SGD(settings.lr, self.momentum, settings.weight_decay, nesterov=self.nesterov)


@dataclass(kw_only=True)
class Muon(UpdateRule):
    """Orthogonalised momentum for the blocks' matrices, and AdamW for the other weights.

    A matrix's step is scaled by 0.2 * sqrt(its longer side), which gives it about the size of AdamW's. So one learning
    rate serves both (Liu et al. 2025, arXiv:2502.16982).

    Muon updates the 2-D matrices of the blocks, including LoRA's. AdamW updates embeddings, the LM head, norms, biases,
    convolutions and stacked experts. The state takes 4 bytes for each weight of a matrix. `backend.shard` is refused,
    since the update needs whole matrices. torch iterates in bfloat16 and MLX in float32, so their steps differ by a few
    percent, and by more where mlx-lm splits a matrix that transformers keeps fused.
    """

    momentum: float = option(0.95, at_least=0, below=1)
    nesterov: bool = True
    ns_steps: int = option(5, at_least=1, below=100)
    """Newton-Schulz iterations."""

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether Muon updates this weight: it takes the matrices of the blocks' linear layers and adapters."""
        # Two axes are not enough: experts' biases and a state-space layer's decay rates have two as well.
        is_linear = (name.endswith(".weight") or "lora_" in name) and "embed" not in name
        return len(shape) == 2 and is_linear and block_of(name) is not None

    def on_torch(self, weights: Mapping[str, Any], settings: AdamW) -> Any:
        from rlplug.backends.torch.update_rules import muon

        return muon(weights, settings, self.momentum, self.nesterov, self.ns_steps)

    def on_mlx(self, settings: AdamW) -> Any:
        from rlplug.backends.mlx.update_rules import Muon

        return Muon(settings.lr, self.momentum, settings.weight_decay, self.nesterov, self.ns_steps)


def rule_of(settings: AdamW, weights: Mapping[str, Any]) -> UpdateRule | None:
    """The rule that `trainer.optimizer` names, or None if AdamW updates all the weights, as it does a critic's."""
    if not isinstance(settings, Trainer) or type(settings.optimizer) is OnlyAdamW:
        return None
    if not taken_by(settings.optimizer, weights):
        raise RlplugError(
            f"The {title(settings.optimizer)} takes none of this model's trained weights. Set trainer.optimizer=adamw."
        )
    return settings.optimizer


def taken_by(rule: UpdateRule | None, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that `rule` updates. AdamW updates the others."""
    if rule is None:
        return {}
    return {name: weight for name, weight in weights.items() if rule.takes(name, tuple(weight.shape))}
