"""TCP: authenticated sockets, over which threads move windows."""
