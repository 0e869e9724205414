"""Devices map memory, copy pieces and report completion."""
