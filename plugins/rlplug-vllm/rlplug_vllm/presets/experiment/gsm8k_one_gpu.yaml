# Qwen2.5-1.5B on GSM8K, with vLLM beside the trainer on one 80 GB GPU. It has not been run.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
task: gsm8k
reward: math
sampler:
  type: vllm
  start: true
generator:
  max_new_tokens: 512
trainer:
  steps: 230  # One epoch.
  prompts_per_step: 32
  lr: 1e-6
  max_tokens: 4096
  eval_every: 25
  checkpoint_every: 25
eval:
  temperature: 0
  limit: 0
