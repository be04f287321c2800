# MAGRPO: a reasoner and an actor share their episode's advantage over the group's other episodes.
generator: tree
advantage: magrpo
loss:
  type: clipped
  kl:
    coef: 0.01  # As advantage.kl, the division by the deviation would blow it up wherever rewards tie.
shaping:
  clip: 10
