import signal

import pytest

from tests.support.nodes import Restartable


@pytest.fixture
def node():
    with Restartable(transports="local,tcp") as running:
        yield running


@pytest.fixture
def far_node():
    with Restartable(transports="local,tcp") as running:
        yield running


@pytest.fixture(params=[signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def how(request):
    return request.param
