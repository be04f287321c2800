# Qwen2.5-1.5B on GSM8K on eight GPUs: four serve vLLM, and four train sharded weights. It has not been run.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
backend:
  type: torch
  shard: true
task: gsm8k
reward: math
sampler:
  type: vllm
  start: true  # On the GPUs that torchrun leaves.
generator:
  max_new_tokens: 512
trainer:
  steps: 230  # Four epochs.
  prompts_per_step: 128
  lr: 1e-6
  max_tokens: 8192
  max_lag: 2
  eval_every: 25
  checkpoint_every: 25
eval:
  temperature: 0
  limit: 0
