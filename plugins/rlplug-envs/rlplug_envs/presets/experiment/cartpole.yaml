# PPO with a small MLP on Gymnasium's CartPole-v1.
model:
  type: mlp
  value_scale: 10
task: seeds
generator:
  type: gymnasium
  env: CartPole-v1
reward: []  # The environment gives it.
advantage:
  type: gae
  gamma: 0.98
  lam: 0.9
  value_clip: null
  critic_epochs: 4
  critic_minibatches: 4
  critic:
    lr: 3e-3
loss:
  type: clipped
  aggregation: token_mean
trainer:
  steps: 30
  prompts_per_step: 16  # Episodes.
  epochs: 4
  minibatches: 4
  lr: 1e-3
  schedule: linear
  max_grad_norm: 0.5
  max_tokens: 16384
  eval_every: 15
eval:
  limit: 32
  pass_reward: 475
