"""The calls of kept regions."""
