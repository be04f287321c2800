# GRPO with a bonus for token entropy, as a share of the largest possible.
advantage: grpo
loss: entropy_regularized
