"""The gpuferry daemon."""

from gpuferry._shared.old_names import keep_old_modules

keep_old_modules(__name__)
