"""`gpuferry run --nixl` puts this folder on PYTHONPATH. Nothing else ever imports from it."""
