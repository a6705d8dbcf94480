"""Estimators that sample distinct outcomes."""
