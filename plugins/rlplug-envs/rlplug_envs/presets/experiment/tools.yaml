# SmolLM2-135M learns to call a tool for products of two numbers, and to report its result.
task: products
generator:
  type: tools
  max_turns: 2
  max_new_tokens: 40
reward:
  exact:
    type: exact
    zero_truncated: true
trainer:
  steps: 5
  prompts_per_step: 4
eval:
  limit: 32
