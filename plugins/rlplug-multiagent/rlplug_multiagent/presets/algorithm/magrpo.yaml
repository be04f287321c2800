# MAGRPO: a reasoner and an actor share their episode's advantage over the group's other episodes.
generator: tree
advantage:
  type: magrpo
  kl:
    coef: 0.01
loss: clipped
shaping:
  clip: 10
