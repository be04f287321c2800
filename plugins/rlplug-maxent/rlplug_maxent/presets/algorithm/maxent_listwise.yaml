# Listwise MaxEnt-GRPO, with the settings of its recipe for mathematics.
advantage: dr_grpo  # Only logged: the loss reads rewards.
loss:
  type: listwise
  tau: 0.5
  q_temperature: 2
  normalize_policy: true
  clip_coef: 1
  skip_ties: true
