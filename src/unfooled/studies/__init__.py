"""Studies, written with the public API alone."""
