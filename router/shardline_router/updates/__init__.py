"""Changes to a running server: adapters that come and go, and new weights."""
