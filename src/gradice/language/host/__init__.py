"""Python code that a program calls: black boxes and environments."""
