# PPO with a small Gaussian MLP on Gymnasium's Pendulum-v1, whose episodes all end by truncation.
model:
  type: mlp
  value_scale: 20
task: seeds
generator:
  type: gymnasium
  env: Pendulum-v1
reward: []  # The environment gives it.
advantage:
  type: gae
  gamma: 0.95
  lam: 0.9
  value_clip: null
  critic_epochs: 4
  critic_minibatches: 8
  critic:
    lr: 3e-3
loss:
  type: clipped
  aggregation: token_mean
trainer:
  steps: 40
  prompts_per_step: 16  # Episodes.
  epochs: 6
  minibatches: 4
  lr: 2e-3
  schedule: linear
  max_grad_norm: 0.5
  max_tokens: 16384
  eval_every: 20
eval:
  limit: 32
  pass_reward: -400
