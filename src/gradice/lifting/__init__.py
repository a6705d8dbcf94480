"""Turns the samplers and discontinuities of ordinary JAX code into sites. `lift.py` lists the passes in order."""
