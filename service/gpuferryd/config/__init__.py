"""Settings, where they are read from, and TLS certificates."""
