"""Pinned host buffers that bytes pass through, and the windows that fill them."""

from gpuferry._shared.old_names import keep_old_names

keep_old_names(__name__)
