"""A GPU of any vendor, on top of the driver interface."""
