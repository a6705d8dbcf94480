"""Biased estimators that differentiate a continuous relaxation of a discrete sample."""
