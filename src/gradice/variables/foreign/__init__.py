"""Equinox and Flax models: their arrays as variables, and their layers inside a program."""
