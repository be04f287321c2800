"""Saves the last finished step on schedule, after a signal, or after an error. `api/steps.py` drives it."""

import logging
from collections.abc import Mapping

from rlplug.interfaces.component import Component
from rlplug.interfaces.errors import first_line
from rlplug.interfaces.settings import Trainer
from rlplug.runs.folder import RunFolder
from rlplug.training import checkpoints
from rlplug.training.best_checkpoint import BestCheckpoint
from rlplug.training.checkpoints import PendingStep
from rlplug.training.runtime import RunState

logger = logging.getLogger(__name__)


class Saver:
    """Holds a copy of the last finished step's state, apart from the weights, which are too large to copy.

    The weights stay those of that step until the next step's first update. Up to then, the step can still be saved.
    """

    def __init__(
        self,
        folder: RunFolder,
        components: Mapping[str, Component],
        state: RunState,
        trainer: Trainer,
        best: BestCheckpoint,
    ) -> None:
        self._folder = folder
        self._components = components
        self._state = state
        self._trainer = trainer
        self._best = best
        self._attempted_step: int | None = None
        self.mark()

    def mark(self, pending: PendingStep | None = None) -> None:
        """Copies the state that `save` will write: at a step's end, or with `pending` just before its evaluation."""
        self._captured = checkpoints.capture(checkpoints.component_states(self._components), self._state, pending)

    def can_stop(self) -> bool:
        """Whether a signal may end the run now: the last step is evaluated, and the next has changed no weights."""
        return self._captured.pending is None and self._captured.matches(self._state)

    def save(self) -> None:
        """Writes the marked step, and prunes older checkpoints."""
        self._write()
        saved = checkpoints.checkpoints(self._folder.path)
        keep = self._trainer.keep_checkpoints
        if len(saved) > keep:
            found = self._best.of_stretches(self._folder.metrics(), saved, self._folder.info())
            checkpoints.prune(self._folder, keep, [best.step for best in found])
        if self._trainer.keep_optimizer == "latest":
            checkpoints.drop_older_moments(self._folder.path)

    def rescue(self) -> None:
        """After an error, writes the marked step if it can. Nothing is pruned, since the weights may have diverged."""
        step = self._captured.step
        if step == 0 or step == self._attempted_step:
            return
        if not self._captured.matches(self._state):
            logger.warning("The error came after the step had changed some weights, so no checkpoint is saved.")
            return
        try:
            self._write()
        except Exception as error:  # Only logged, so as not to hide the error that is ending the run.
            logger.warning("Cannot save the finished steps (%s).", first_line(error))
        else:
            logger.warning("Step %d is saved. Continue from it with run_dir=%s resume=true.", step, self._folder.path)

    def _write(self) -> None:
        step = self._captured.step
        self._attempted_step = step
        if step > 0 and step not in checkpoints.checkpoints(self._folder.path):
            checkpoints.save(self._folder.path, self._captured, self._state)
