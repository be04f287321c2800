# PPO (Schulman et al. 2017, arXiv:1707.06347): GAE with a trained critic, and the KL penalty in the reward.
advantage:
  type: gae
  critic_epochs: 2  # Each costs as much as the policy's update.
  kl:
    coef: 0.01
loss: clipped
shaping:
  clip: 10
