"""Variables, and the modules and collections that contain them."""
