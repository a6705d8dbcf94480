"""Tools that emit steps and build programs."""
