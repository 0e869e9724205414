"""The GPU driver, as the client and the daemon both use it."""
