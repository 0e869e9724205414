"""Measure a transfer engine between two processes, and check every byte that it moved."""
