"""A transfer's life: from a request, through its turn at each resource, to its outcome."""
