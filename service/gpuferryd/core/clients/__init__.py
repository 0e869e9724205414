"""Who uses the daemon: clients, their tenants, and what is counted for each."""
