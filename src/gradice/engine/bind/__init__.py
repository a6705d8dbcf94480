"""Expands each abstract site into the steps of its binding."""
