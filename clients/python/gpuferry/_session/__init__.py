"""The conversation with a daemon: its state, the lock around it, and the carriers beneath it."""
