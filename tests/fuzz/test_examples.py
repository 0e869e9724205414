"""Fuzzing takes too long for every run of the tests, but its examples must keep working."""

from contextlib import suppress

import pytest

from gpuferry.errors import Error
from tests.fuzz.targets import CONVERSATIONS, PARSERS
from tests.support.processes import run_child


@pytest.mark.parametrize("name", PARSERS | CONVERSATIONS)
def test_a_parser_keeps_its_promises_for_its_examples(name):
    target, _, examples = (PARSERS | CONVERSATIONS)[name]
    assert examples
    for example in examples:
        with suppress(Error):  # A refusal is an answer too.
            target(example)


def converse(name):
    from tests.fuzz import daemon  # It patches the daemon's modules, so it needs its own process.

    target, _, examples = daemon.TARGETS[name]
    for example in examples:
        target(example)
    print(len(examples))


@pytest.mark.parametrize("name", ["client", "ring", "peer"])
def test_the_daemon_endures_the_examples(name):
    assert int(run_child(converse, name)) > 0
