"""The ring: shared memory through which a client's frames pass with no system call."""
