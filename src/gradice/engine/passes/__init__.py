"""The static analyses and rewrites of a program."""
