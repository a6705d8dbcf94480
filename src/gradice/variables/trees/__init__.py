"""Snapshots of variables as trees of arrays, with their paths and filters."""
