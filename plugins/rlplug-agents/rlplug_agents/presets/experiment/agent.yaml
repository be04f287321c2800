# SmolLM2-135M learns to answer an agent that asks twice. Set generator.function to your own.
task: arithmetic
generator:
  type: agent
  function: rlplug_agents.example:ask_twice
  max_new_tokens: 12
trainer:
  steps: 10
  prompts_per_step: 4
eval:
  limit: 48
