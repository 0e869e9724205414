"""Every target that needs no daemon, by name."""

from tests.fuzz import adapter, parsers, records, weights

PARSERS = parsers.TARGETS | records.TARGETS | adapter.TARGETS | weights.TARGETS
#: These take several frames.
CONVERSATIONS = weights.CONVERSATIONS
