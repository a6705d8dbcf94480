"""Distributions of NumPyro and Distrax, and their corrections."""
