"""The calls of a client that comes back after a restart."""
