"""Finds where a derivative would break the assumptions of an estimator that the user named, and rejects it there."""
