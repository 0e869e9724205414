"""The gpuferry daemon."""
