"""Estimators that weight costs by a derivative of the probability."""
