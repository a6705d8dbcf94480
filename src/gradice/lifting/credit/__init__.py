"""Turns what a function returns into costs, with credit by step and by row."""
