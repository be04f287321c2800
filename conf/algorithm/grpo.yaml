# GRPO (Shao et al. 2024, arXiv:2402.03300), without its KL term.
advantage: grpo
loss:
  type: clipped
  aggregation: sequence_mean
