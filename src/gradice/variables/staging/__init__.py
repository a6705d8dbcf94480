"""How variables pass through JAX's transforms: scopes, capture, substitution and compilation."""
