# xDr.GRPO: Dr. GRPO with a group's weight moved to its best completions.
advantage: dr_grpo
loss: xdr
