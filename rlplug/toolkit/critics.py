"""What methods with a critic share."""

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.types import Array


def clipped_value_loss(values: Array, old: Array, targets: Array, clip: float | None, xp: ArrayNamespace) -> Array:
    """PPO's: half the squared error, or that of the value held within `clip` of the old one if that is larger."""
    near = values if clip is None else xp.clip(values, old - clip, old + clip)
    return 0.5 * xp.maximum((values - targets) ** 2, (near - targets) ** 2)
