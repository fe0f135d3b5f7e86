"""Describes this machine: `probes` gather `facts`, `findings` judges them, `report` prints both."""
