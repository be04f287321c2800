# GSPO (Zheng et al. 2025, arXiv:2507.18071): one ratio a completion. It differs from GRPO once a rollout has several updates.
advantage: grpo
loss: gspo
