"""A shard: one rank of a model. It holds weights and a cache, and runs the steps it is sent."""
