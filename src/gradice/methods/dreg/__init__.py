"""`gd.DReG`, the doubly reparameterized gradient."""
