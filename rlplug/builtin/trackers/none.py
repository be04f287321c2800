from dataclasses import dataclass

from rlplug import Tracker


@dataclass
class NoTracker(Tracker):
    """Nothing besides the run folder, which is always written."""
