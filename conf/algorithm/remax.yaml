# ReMax (Li et al. 2023, arXiv:2310.10505): the greedy completion's reward is the baseline.
advantage: remax
loss:
  type: reinforce
  aggregation: constant  # A completion is one action, so its tokens' log-probs add up.
