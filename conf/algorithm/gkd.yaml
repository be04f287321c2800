# GKD (Agarwal et al. 2024, arXiv:2306.13649): the teacher's whole distribution at each token that the policy samples.
generator:
  group_size: 1
advantage: none
loss: gkd
