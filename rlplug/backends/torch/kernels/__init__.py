"""The fast computations, each equal to a plain one up to rounding."""
