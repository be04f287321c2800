from dataclasses import dataclass

from rlplug import Selector


@dataclass
class All(Selector):
    """Trains on every group of one fresh rollout."""
