"""What a run measures, logs and displays."""
