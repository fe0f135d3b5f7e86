"""Which shards there are, and which of them make a working group."""
