# SEED-GRPO: GRPO with smaller steps on the questions whose sampled answers disagree.
advantage:
  type: seed
  base: grpo
loss:
  type: clipped
  aggregation: sequence_mean
