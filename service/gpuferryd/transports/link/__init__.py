"""Links between daemons, and the one pipeline that runs on them."""
