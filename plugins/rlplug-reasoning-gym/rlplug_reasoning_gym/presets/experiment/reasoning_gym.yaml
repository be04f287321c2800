# SmolLM2-135M learns reasoning-gym's sums and differences of two digits.
task:
  type: reasoning_gym
  name: chain_sum
  options: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}
  size: 600
  held_out: 40
  system: Answer briefly.
generator:
  max_new_tokens: 16
trainer:
  steps: 12
  prompts_per_step: 4
