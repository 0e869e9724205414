"""Pinned host buffers that bytes pass through, and the windows that fill them."""
