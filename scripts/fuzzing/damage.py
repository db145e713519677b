"""Ways to damage lists, bytes and JSON."""

import json
import random
from typing import Any

EXTREMES = (-1, 1, 2, 10**7, -(10**7), 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63))


def damage_list(items: list[Any], rng: random.Random) -> None:
    kind = rng.choice(["set", "move", "move", "drop", "add", "clear"]) if items else "add"
    first, second = (rng.randrange(len(items) or 1) for _ in range(2))
    if kind == "set" and not isinstance(items[first], float):
        items[first] = rng.choice(EXTREMES)
    elif kind == "move" and not isinstance(items[first], float):  # the sum stays, modulo 2**64
        amount = rng.choice(EXTREMES)
        for at, change in ((first, amount), (second, -amount)):
            items[at] = (items[at] + change + 2**63) % 2**64 - 2**63
    elif kind == "add":
        items.insert(first, rng.choice([0, 1]))
    elif kind == "clear":
        items.clear()
    else:
        del items[first]


def damage_bytes(data: bytes, rng: random.Random) -> bytes:
    """Half of the time it hits the end of the file, where a zip lists its entries."""
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(rng.choice([0, max(0, len(damaged) - 2000)]), len(damaged) + 1)
        size = rng.choice([1, 1, 1, 2, 4, 100])
        kind = rng.choice(["replace"] * 5 + ["zero", "insert", "delete", "truncate"])
        if kind == "replace":
            damaged[at : at + size] = rng.randbytes(size)
        elif kind == "zero":
            damaged[at : at + size] = bytes(size)
        elif kind == "insert":
            damaged[at:at] = rng.randbytes(size)
        elif kind == "delete":
            del damaged[at : at + size]
        else:
            del damaged[at:]
    return bytes(damaged)


def damage_json(text: str | bytes, rng: random.Random) -> str:
    """Change one value, which may lie in a document that a string of this one holds."""
    holder = [json.loads(text)]
    parent: Any = holder
    key: Any = 0
    while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.93:
        parent = parent[key]
        key = rng.choice(list(parent)) if isinstance(parent, dict) else rng.randrange(len(parent))
    value = parent[key]
    if isinstance(value, str) and value.startswith(('{"', "[1, {")) and rng.random() < 0.8:
        parent[key] = damage_json(value, rng)
    elif parent is not holder and rng.random() < 0.2:
        del parent[key]
    elif isinstance(value, int) and rng.random() < 0.7:
        parent[key] = rng.choice([0, -1, value + 1, 2**40, 2**63, 2**70])
    elif isinstance(value, str) and rng.random() < 0.7:
        parent[key] = rng.choice(["", "x", ".", value[:-1], f"{value}.x", "a\0", "\ud800", "é"])
    else:
        parent[key] = rng.choice([None, True, 0, 0.5, "x", [], {}, [value], {"x": value}])
    return json.dumps(holder[0])
