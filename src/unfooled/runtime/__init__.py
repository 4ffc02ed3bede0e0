"""Running someone else's model: input checks, modes, seeds, batches, files and processes."""
