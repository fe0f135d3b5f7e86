"""The pieces that models are made of, each holding one rank's partition of its weights."""
