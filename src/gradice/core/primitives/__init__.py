"""The primitives that guard derivatives and report runtime checks."""
