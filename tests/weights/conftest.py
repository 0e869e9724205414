from contextlib import ExitStack

import pytest

from gpuferry.weights import Publisher, Subscriber


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def publish_from(ferry, stack):
    return lambda *arguments, **keywords: stack.enter_context(
        Publisher(ferry, *arguments, **keywords)
    )


@pytest.fixture
def subscribe(owner, stack):
    """On the publishers' node, and then on another."""
    return lambda *arguments, **keywords: stack.enter_context(
        Subscriber(owner, *arguments, **keywords)
    )
