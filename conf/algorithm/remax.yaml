# ReMax (Li et al. 2023, arXiv:2310.10505): the greedy reply's reward is the baseline.
advantage: remax
loss:
  type: reinforce
  aggregation: constant  # A reply is one action, so its tokens' log-probs add up.
