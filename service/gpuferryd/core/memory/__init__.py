"""What a transfer may touch: devices, mappings, regions and tokens."""
