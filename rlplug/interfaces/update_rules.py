"""What `trainer.optimizer` chooses: the formula that turns a policy's gradients into changes of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from rlplug.interfaces.component import Component
from rlplug.interfaces.networks import AdamW


@dataclass(kw_only=True)
class UpdateRule(Component):
    """Builds an optimiser of a framework's own library. The back end clips, schedules and checkpoints around it."""

    kind = "optimizer"
    elementwise: ClassVar[bool] = False
    """Whether each number of a weight is updated on its own. Only then can `backend.shard` split the weights."""

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether it updates this weight. AdamW has the others."""
        return True

    def on_torch(self, weights: Mapping[str, Any], settings: AdamW) -> Any:
        """A `torch.optim.Optimizer` of the weights that it takes. Each group's rate follows the schedule."""
        raise NotImplementedError

    def on_mlx(self, settings: AdamW) -> Any:
        """An `mlx.optimizers.Optimizer`. Its rate follows the schedule."""
        raise NotImplementedError

    @classmethod
    def runs_on(cls, framework: str) -> bool:
        method = f"on_{framework}"
        return getattr(cls, method, None) is not getattr(UpdateRule, method, None)


@dataclass(kw_only=True)
class OnlyAdamW(UpdateRule):
    """AdamW for all the weights, with trainer.betas and trainer.eps."""

    elementwise = True

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        return False

    @classmethod
    def runs_on(cls, framework: str) -> bool:
        return True
