"""What the two ends of a link say of leases."""
