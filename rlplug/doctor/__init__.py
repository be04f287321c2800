"""`rlplug doctor`: whether rlplug computes rightly on this machine's device, and with a given model."""
