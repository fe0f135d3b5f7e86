"""Finding a checkpoint, and reading one rank's share of it."""
