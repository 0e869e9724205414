"""The two ways in which a client's messages reach the daemon."""
