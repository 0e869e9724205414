"""The loop, its poller and its threads, and what keeps one request from blocking them."""
