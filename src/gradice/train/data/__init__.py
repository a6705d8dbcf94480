"""Batches, and their transfer to the devices."""
