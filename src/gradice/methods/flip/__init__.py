"""`gd.Flip`, and any estimator that runs the rest of the program again at a neighbor of its sample."""
