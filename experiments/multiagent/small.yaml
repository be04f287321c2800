# A reasoner and an actor on the default task, scaled down for a CPU.
model:
  lora: {rank: 8, layers: 4}
generator:
  max_new_tokens: 12
advantage:
  kl: {coef: 0}
  critic_epochs: 2
  critic: {lr: 3e-4}
loss:
  kl: {coef: 0}
trainer:
  lr: 3e-4
  prompts_per_step: 4
  token_budget: 4500
  steps: 100
  eval_every: 100
  checkpoint_every: 0
eval:
  limit: 64
