"""Prepared transfers: checked and planned once, and then started any number of times."""
