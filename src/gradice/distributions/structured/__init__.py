"""Distributions over subsets, rankings and a solver's solutions."""
