# Which components a run has unless told otherwise. Their options default in their dataclasses.
# The back end is mlx on Apple silicon, and torch elsewhere.
algorithm: grpo
model: causal_lm
sampler: local
task: arithmetic
generator: sample
reward: exact
advantage: grpo
loss: clipped
selector: all
tracker: none
