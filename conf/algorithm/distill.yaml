# On-policy distillation (Lu et al. 2025): the teacher scores each token that the policy samples.
generator:
  group_size: 4
advantage: distill
loss: importance_sampling
