"""Particle filters: `gd.marginalize` with `num_particles`."""
