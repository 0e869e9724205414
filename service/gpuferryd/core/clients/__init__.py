"""Who uses the daemon: clients, their tenants, and what is counted for each."""

from gpuferry._shared.old_names import keep_old_names

keep_old_names(__name__)
