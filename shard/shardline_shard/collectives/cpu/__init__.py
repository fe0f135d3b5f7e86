"""Collectives between CPU ranks: shared memory on one host, and gloo across hosts."""
