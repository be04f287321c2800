# DPO (Rafailov et al. 2023, arXiv:2305.18290) on the columns chosen and rejected. IPO is loss.variant=ipo.
generator: pairs
reward: []
advantage: none
loss: dpo
trainer:
  lr: 1.0e-6
eval:
  loss: true
