"""What a dialer does about a peer that restarts."""
