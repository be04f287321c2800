# Countdown with a model of a million weights, on which methods can be told apart in minutes.
model:
  name: experiment:countdown_model
task: countdown
backend:
  device: cpu
  precision: fp32
trainer:
  steps: 30
  prompts_per_step: 16
  lr: 2.0e-4
  max_tokens: 8192
  eval_every: 15
  checkpoint_every: 0
eval:
  reward: countdown
  samples: 16
  limit: 64
