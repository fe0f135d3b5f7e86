"""Two stages across a slow link, against one host and against tensor parallelism across it."""
