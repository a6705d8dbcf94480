"""Evolution strategies on large models: the options of `gd.perturb`."""
