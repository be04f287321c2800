# The proving ground's teacher: twice the size, and taught by a solver that seldom misses and then tries again.
defaults:
  - countdown_model
  - _self_
model:
  type: scratch
  width: 192
task:
  type: countdown
  aim: 0.8
  retry: 1.0
