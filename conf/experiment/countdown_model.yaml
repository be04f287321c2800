# The proving ground's model. It imitates a solver that often misses, so it knows the format and little more.
algorithm: sft
model:
  type: scratch
  width: 160
  layers: 3
  context: 192
  characters: ',>:+-*=|'
  numbers: 51
  # For several roles: a later one goes on where the earlier one's working stopped.
  chat_template: >-
    {{ messages[-1].content | replace('Problem:\n', '') | replace('Context:\n', '') | replace('\n', '') }}
task:
  type: countdown
  levels: [2, 3, 3, 3, 3, 3, 3, 3, 3, 3]
  demonstrations: 60000
backend:
  device: cpu
  precision: fp32
trainer:
  steps: 1400
  prompts_per_step: 64
  lr: 2.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
  schedule: cosine
  max_tokens: 8192
  eval_every: 0
  checkpoint_every: 700
  keep_checkpoints: 1
