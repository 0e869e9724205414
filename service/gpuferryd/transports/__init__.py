"""Transports move a plan, window by window."""
