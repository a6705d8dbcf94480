"""Branches, scans and episodes."""
