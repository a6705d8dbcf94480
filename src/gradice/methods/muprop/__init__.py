"""MuProp: a control variate from a run of the program at the means of its samples."""
