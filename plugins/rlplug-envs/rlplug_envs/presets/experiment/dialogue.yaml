# SmolLM2-135M learns to find a number in three guesses, with a hint after each.
task: guessing
generator:
  type: dialogue
  max_turns: 3
  max_new_tokens: 6
reward: []  # The game gives it.
trainer:
  steps: 10
  prompts_per_step: 4
eval:
  limit: 50
  pass_reward: 0.5  # The number was found.
