"""The calls and the compact frame of leases."""
