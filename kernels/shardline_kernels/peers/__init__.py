"""Triton collectives over memory that every rank has mapped. Who maps it is not their concern."""

from shardline_kernels.peers.group import PeerGroup, precompile
from shardline_kernels.peers.layout import MOST_PROGRAMS, MOST_RANKS, Layout

__all__ = ["MOST_PROGRAMS", "MOST_RANKS", "Layout", "PeerGroup", "precompile"]
