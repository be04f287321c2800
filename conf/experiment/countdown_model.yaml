# The proving ground's model. It imitates a solver that often misses, so it knows the format and little more.
algorithm: sft
model:
  type: scratch
  width: 160
  layers: 3
  context: 192
  characters: ',>:+-*=|'
  numbers: 51
  # For several roles: a later one goes on from the earlier ones' working, with another attempt.
  chat_template: >-
    {% set text = messages[-1].content %}{{ text | replace('Problem:\n', '') | replace('\n\nContext:\n', '') | replace('\n\n', '|') }}{{ '|' if 'Context:' in text }}
task:
  type: countdown
  levels: [2, 3, 3, 3, 3, 3, 3, 3, 3, 3]
  demonstrations: 60000
backend:
  device: cpu
  precision: fp32
trainer:
  steps: 1500
  prompts_per_step: 64
  lr: 2.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 50
  schedule: cosine
  max_tokens: 8192
  eval_every: 0
  checkpoint_every: 500
  keep_checkpoints: 1
