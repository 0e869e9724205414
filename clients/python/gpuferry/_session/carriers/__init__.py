"""The two ways in which a client's messages travel to the daemon and back."""
