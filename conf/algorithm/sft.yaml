# Supervised fine-tuning on a column of completions, or on the assistant's turns of conversations.
generator: given
reward: []
advantage: none
loss: sft
trainer:
  lr: 2.0e-5
eval:
  loss: true
