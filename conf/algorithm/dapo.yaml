# DAPO (Yu et al. 2025, arXiv:2503.14476): a higher upper clip, dynamic sampling, and care with long completions.
advantage: grpo
loss:
  type: clipped
  clip_high: 0.28
  aggregation: token_mean
  mask_truncated: true
selector: informative
shaping:
  overlong_share: 0.2  # The paper's 4096 of 20480 tokens.
