"""What is done with a program: `expectation`, `run` and `trace`."""
