"""Clients that come back after a restart of the daemon, and those who wait for them."""
