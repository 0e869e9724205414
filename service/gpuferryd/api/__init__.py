"""Everything inbound: decode, call the core, encode."""
