"""What tests stand on: tiny checkpoints, oracles, and real servers."""
