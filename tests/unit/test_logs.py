"""The log survives a shortage of memory, and never passes one on to whoever logs."""

import logging

import pytest

from gpuferryd.telemetry import logs


def short_once(function):
    shortages = [MemoryError]

    def call(*arguments):
        if shortages:
            raise shortages.pop()
        return function(*arguments)

    return call


@pytest.mark.parametrize("step", ["format", "write"])
def test_a_line_that_finds_no_memory_is_counted_and_the_next_is_written(step, monkeypatch, capfd):
    writer = logs.Writer()
    owner, name = (writer, "format") if step == "format" else (logs, "_write")
    monkeypatch.setattr(owner, name, short_once(getattr(owner, name)))
    for text in "lost", "kept":
        writer.handle(logging.makeLogRecord({"msg": text}))
        writer.flush()
    assert capfd.readouterr().err.splitlines()[0] == "kept"
    assert writer.dropped == 1
