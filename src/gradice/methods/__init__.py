"""Methods that need more than their own site. Each plugs into the engine through the hooks of `engine/method.py`."""
