# REINFORCE++ (Hu 2025, arXiv:2501.03262): whitening over the batch. advantage.baseline=mean adds a group baseline.
advantage:
  type: reinforce_pp
  kl:
    coef: 0.01
loss: clipped
