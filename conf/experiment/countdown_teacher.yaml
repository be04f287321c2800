# The proving ground's teacher: larger, and taught by a solver that seldom misses and then tries again.
defaults:
  - countdown_model
  - _self_
model:
  type: scratch
  width: 200
task:
  type: countdown
  aim: 0.8
  retry: 1.0
trainer:
  steps: 1000
  checkpoint_every: 500
