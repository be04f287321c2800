"""The fast sampler on torch. `decoder.py` follows `backends/scheduler.py`, and uses the rest."""
