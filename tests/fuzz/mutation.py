"""Change one field of a message. Changing bytes seldom gets past protobuf's lengths."""

import json
import math
import re

from google.protobuf.descriptor import FieldDescriptor as Field

_EDGES = [(1 << bits) + step for bits in (15, 16, 31, 32, 50, 63, 64) for step in (-8, -1, 0)]
_SECONDS = [0.0, -1.0, 1e-9, 0.001, 5.0, 1e18, 1e300, math.inf, math.nan]
_WORDS = ["", "cpu", "cuda:0", "uint8", "float16", "local", "rdma", "tcp", "\0", "é\n", "x" * 2000]
_JSON = [
    *_EDGES,
    *_SECONDS,
    *_WORDS,
    -1,
    0,
    1,
    10**30,
    None,
    True,
    [],
    {},
    [[]],
    {"a": 1},
    "../a",
    "\ud800",
]


def mutate_json(data, random):
    """Put another value in place of a number, a string or an innermost list of some JSON."""
    pattern = random.choice([rb'\d+|"[^"]*"', rb"\[[^][]*\]", rb"\[\[.*?\]\]"])
    start, end = random.choice([it.span() for it in re.finditer(pattern, data)] or [(0, 0)])
    value = json.dumps(random.choice(_JSON)).encode()
    return data[:start] + (b"[" * 1500 if random.random() < 0.01 else value) + data[end:]


def mutate(message, random, tokens):
    present = [field for field, _ in message.ListFields()]
    fields = present if present and random.random() < 0.8 else message.DESCRIPTOR.fields
    if not fields:
        return
    field = random.choice(fields)
    held = getattr(message, field.name)
    if random.random() < 0.05:
        message.ClearField(field.name)
    elif field.is_repeated:
        _mutate_list(held, field, random, tokens)
    elif field.message_type:
        held.SetInParent()
        mutate(held, random, tokens)
    else:
        setattr(message, field.name, _value(field, held, random, tokens))


def _mutate_list(items, field, random, tokens):
    if field.message_type and field.message_type.GetOptions().map_entry:
        value = field.message_type.fields_by_name["value"]
        items[random.randrange(60)] = _value(value, random.random() < 0.5, random, tokens)
    elif items and random.random() < 0.15:
        items.append(random.choice(items))
    elif not items or random.random() < 0.1:
        items.add() if field.message_type else items.append(_value(field, None, random, tokens))
    elif field.message_type:
        mutate(random.choice(items), random, tokens)
    else:
        at = random.randrange(len(items))
        items[at] = _value(field, items[at], random, tokens)


def _value(field, old, random, tokens):
    """It may be out of the field's range, which protobuf answers with ValueError."""
    if field.type == Field.TYPE_BOOL:
        return not old
    if field.type == Field.TYPE_DOUBLE:
        return random.choice(_SECONDS)
    if field.type == Field.TYPE_STRING:
        return random.choice([*_WORDS, *tokens * 4])
    if field.type == Field.TYPE_BYTES:
        size = random.choice([0, 1, 2, 3, 4, 8, 16])
        return bytes(random.choices([0, 0, 0, 1, 2, 5, 127, 128, 255], k=size))
    near = (old or 0) + random.choice([-1, 1])
    return random.choice(
        [near, random.randrange(12), random.choice(_EDGES), -random.choice(_EDGES)]
    )
