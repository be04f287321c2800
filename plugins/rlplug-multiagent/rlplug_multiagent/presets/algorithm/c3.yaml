# C3 (arXiv:2603.06859): two plans of a reasoner, four answers to each, and each turn compared with its siblings.
generator:
  type: tree
  fanouts: [2, 4]
advantage: c3
loss:
  type: clipped
  kl:
    coef: 0.01  # C3's credit takes no KL penalty, so it goes in the loss.
