# SAPO (Gao et al. 2025, arXiv:2511.20347): a smooth gate in place of the clip.
advantage: grpo
loss: sapo
