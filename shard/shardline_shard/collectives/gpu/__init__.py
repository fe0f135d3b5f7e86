"""Collectives between GPU ranks: the custom all-reduce on one host, and NCCL."""
