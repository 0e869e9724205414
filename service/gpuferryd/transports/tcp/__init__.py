"""TCP: payload sockets, over which threads move windows."""
