"""Testing a model and its surrogates before trusting them: measurements, then checks, then findings."""
