"""A transfer's life: from a request, through its turn at each resource, to its outcome."""

from gpuferry._shared.old_names import keep_old_names

keep_old_names(__name__)
