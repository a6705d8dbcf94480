"""Estimators with a differentiable control variate."""
