# CISPO (MiniMax 2025, arXiv:2506.13585): caps the ratio and keeps every token's gradient.
advantage: grpo
loss: cispo
