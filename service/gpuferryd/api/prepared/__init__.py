"""The calls and the compact frame of prepared transfers."""
