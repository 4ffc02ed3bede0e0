"""Where an attack's directions come from, when the model's own gradient is missing or of little use."""
