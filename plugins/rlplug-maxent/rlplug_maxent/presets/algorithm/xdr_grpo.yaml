# xDr.GRPO: Dr. GRPO with a group's weight moved to its best replies.
advantage: dr_grpo
loss: xdr
