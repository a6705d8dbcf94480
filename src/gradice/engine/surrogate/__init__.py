"""From a run's costs, weights and scores to one loss with the right derivatives."""
