"""All around the step: the run folder, checkpoints, evaluation and reports."""
