"""Starts a router and its shards on this machine, and keeps them running."""
