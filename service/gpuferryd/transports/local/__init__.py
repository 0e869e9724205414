"""Transfers within one node."""

from gpuferry._shared.old_names import keep_old_names

keep_old_names(__name__)
