"""What a score estimator subtracts from the cost to lower its variance."""
