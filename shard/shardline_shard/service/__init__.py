"""The shard as a process: it talks to the router, and feeds and watches the compute thread."""
