# MAPPO: a reasoner and an actor, each measured against a trained critic of the state before its turn.
generator: tree
advantage:
  type: mappo
  kl:
    coef: 0.01
loss: clipped
shaping:
  clip: 10
