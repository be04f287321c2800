# All five of the example's components.
generator: second_try
reward: vowels
advantage: rank
loss:
  type: scaled
  factor: 3
selector: widest
