# RLOO (Ahmadian et al. 2024, arXiv:2402.14740): a leave-one-out baseline, with the KL penalty in the reward.
advantage:
  type: kl_shaped
  base: rloo
  kl:
    coef: 0.05
loss:
  type: clipped
  aggregation: constant  # A completion is one action, so its tokens' log-probs add up.
