# Dr. GRPO (Liu et al. 2025, arXiv:2503.20783): no division by the group's deviation or the completion's length.
advantage: dr_grpo
loss:
  type: clipped
  aggregation: constant
