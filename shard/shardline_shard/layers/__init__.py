"""The pieces that models are made of, each holding one rank's share of its weights."""
