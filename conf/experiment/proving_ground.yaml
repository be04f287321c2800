# Countdown with a model of a million weights, on which methods can be told apart in minutes.
model:
  name: experiment:countdown_model
task: countdown
backend:
  device: cpu
  precision: fp32
trainer:
  steps: 24
  prompts_per_step: 16
  lr: 3.0e-4
  max_tokens: 8192
  eval_every: 12
  checkpoint_every: 0
eval:
  reward: countdown
  samples: 16
  limit: 64
