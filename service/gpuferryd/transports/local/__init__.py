"""Transfers within one node."""
