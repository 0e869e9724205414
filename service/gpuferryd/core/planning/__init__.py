"""Turn selections into a plan: check them whole, and work out where each byte lies."""
