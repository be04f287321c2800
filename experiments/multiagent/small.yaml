# A reasoner and an actor on sums of digits, scaled down for a CPU.
model:
  lora: {rank: 8, layers: 4}
task:
  largest: 9
generator:
  max_new_tokens: 10
reward:
  exact: {zero_truncated: false}  # Under the roles' prompts the model seldom stops, so nothing would score.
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
  samples: 2
