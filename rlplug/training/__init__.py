"""The training step, and what it needs: data, rewards, evaluation and checkpoints."""
