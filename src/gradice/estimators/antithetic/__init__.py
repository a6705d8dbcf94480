"""Estimators whose samples are negatively correlated."""
