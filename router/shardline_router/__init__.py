"""The router: it owns every request, and drives groups of shards one step at a time."""
