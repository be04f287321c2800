from rlplug import Array, ArrayNamespace


def pessimistic(ratio: Array, advantages: Array, low: float, high: float, xp: ArrayNamespace) -> Array:
    """PPO's clip: a bound binds only on the side where the objective would gain."""
    return xp.where(advantages < 0, xp.maximum(ratio, low), xp.minimum(ratio, high))
