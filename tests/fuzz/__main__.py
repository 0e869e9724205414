"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET [libFuzzer's options]`.

With no target it lists them all.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris
from google.protobuf.message import DecodeError

from tests.fuzz.mutation import mutate, mutate_json

with atheris.instrument_imports(include=["gpuferry", "gpuferryd"]):
    from gpuferry._shared.framing import framed
    from gpuferry.errors import Error
    from tests.fuzz import daemon, parsers
    from tests.fuzz.targets import CONVERSATIONS, PARSERS

FRAMED = CONVERSATIONS | daemon.TARGETS
if len(sys.argv) == 1:
    print(*PARSERS, *FRAMED)
    sys.exit()
name = sys.argv[1]
target, kind, seeds = (PARSERS | FRAMED)[name]


def attempt(data):
    with suppress(Error, DecodeError):
        target(data)


def vary(data, longest, seed):
    random, several = Random(seed), name in FRAMED
    frames = (parsers.frames_in(data) if several else [data]) or [b""]
    at = random.randrange(len(frames))
    if several and random.random() < 0.15:
        frames.insert(at, random.choice(parsers.frames_in(random.choice(seeds))))
    elif kind is json and random.random() < 0.6:
        frames[at] = mutate_json(frames[at], random)
    # A compact frame begins with a zero, as no protobuf message does.
    elif kind not in (None, json) and frames[at][:1] != b"\0" and random.random() < 0.8:
        with suppress(DecodeError, ValueError):
            mutate(message := kind.FromString(frames[at]), random, [daemon.TOKEN])
            frames[at] = message.SerializeToString()
    else:
        frames[at] = atheris.Mutate(frames[at], max(longest, len(frames[at])))
    return (b"".join(map(framed, frames)) if several else frames[0])[:longest]


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, "-len_control=0", *sys.argv[2:]], attempt, custom_mutator=vary
    )
    atheris.Fuzz()
