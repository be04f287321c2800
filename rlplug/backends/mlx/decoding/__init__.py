"""The fast sampler on MLX. `decoder.py` follows `backends/scheduler.py`, and uses the rest."""
