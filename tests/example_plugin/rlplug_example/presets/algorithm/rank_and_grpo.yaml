# Blends the example's estimator with a built-in one, without any code.
advantage:
  type: blend
  parts: [rank, dr_grpo]
  weights: {rank: 0.25, dr_grpo: 2}
