"""JAX's random numbers, computed in forms that compile and run faster."""
