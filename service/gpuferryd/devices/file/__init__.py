"""Files as a kind of memory. Clients open them, and the daemon only ever sees descriptors."""
