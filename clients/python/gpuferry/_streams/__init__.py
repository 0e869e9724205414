"""Order transfers with the caller's GPU streams."""
