"""Finding a checkpoint, and reading one rank's partition of it."""
