"""`gd.record` and `gd.replay`, and the metrics of reweighted samples."""
