# A Reactive Transformer learns to recall facts from its memory: a supervised warm start, then PPO in four stages.
backend: torch
model: reactive
task: recall
generator:
  type: memory
  warm_start:
    steps: 1000
    until_recall: 0.3
  stages:
    single_step: {strategy: single_step, steps: 30, unfreeze_after: 10}
    multi_step: {strategy: multi_step, steps: 20}
    long_range: {strategy: long_range, steps: 20}
    # Alone, multi_step rewards answering with the latest fact and long_range with the first, so each undoes the other.
    mixed: {}
reward:
  type: memory_similarity
advantage: memory_critic
loss:
  type: clipped
  aggregation: token_mean
  entropy_coef: 0.01
trainer:
  steps: 200
  prompts_per_step: 64
  lr: 3.0e-4
  weight_decay: 0.01
  max_tokens: 8192
  eval_every: 50
  checkpoint_every: 50
eval:
  limit: 768
