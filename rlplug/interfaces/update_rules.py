"""What `trainer.optimizer` chooses: the formula that turns a policy's gradients into changes of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from rlplug.interfaces.component import Component
from rlplug.interfaces.networks import AdamW


@dataclass(kw_only=True)
class UpdateRule(Component):
    """Builds a torch or MLX optimiser. The back end adds gradient clipping, the schedule and checkpointing.

    Whatever the rule, `settings` has the type `AdamW`. That class is no optimiser: it only holds hyperparameters, such
    as `lr`, `betas` and `weight_decay`.

    The optimiser is stepped without a closure. Checkpoints save its `state_dict()` in torch and its `state` in MLX,
    which may hold arrays, numbers and strings. Keep no changing state on the rule itself.
    """

    kind = "optimizer"
    elementwise: ClassVar[bool] = False
    """Whether each element of a weight is updated independently, as in AdamW. `backend.shard` needs that."""

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether this optimiser updates the named weight. AdamW updates all the others."""
        return True

    def on_torch(self, weights: Mapping[str, Any], settings: AdamW) -> Any:
        """Returns a `torch.optim.Optimizer` for `weights`. The schedule scales each parameter group's learning rate."""
        raise NotImplementedError

    def on_mlx(self, settings: AdamW) -> Any:
        """Returns an `mlx.optimizers.Optimizer`. The schedule scales its learning rate."""
        raise NotImplementedError

    @classmethod
    def runs_on(cls, framework: str) -> bool:
        """Whether the class defines the method for this framework, such as `on_torch`."""
        method = f"on_{framework}"
        return getattr(cls, method, None) is not getattr(UpdateRule, method, None)


@dataclass(kw_only=True)
class OnlyAdamW(UpdateRule):
    """AdamW for all the weights, with trainer.betas and trainer.eps."""

    elementwise = True  # Each element is updated independently, so the weights may be sharded.

    def takes(self, name: str, shape: tuple[int, ...]) -> bool:
        return False  # The back end's built-in AdamW updates every weight that a rule does not take.

    @classmethod
    def runs_on(cls, framework: str) -> bool:
        return True
