"""What the client and the daemon both need: array specs, framing, host copies and GPU drivers."""
