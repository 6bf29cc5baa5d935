"""The ways in which a file of a state folder gets damaged."""

import numpy as np


def flip_a_bit(path, rng):
    """In a byte that is not zero, since most of a SQLite file is unused."""
    content = bytearray(path.read_bytes())
    used = np.flatnonzero(np.frombuffer(content, np.uint8))
    if len(used):
        content[rng.choice(used)] ^= 1 << rng.randrange(8)
        path.write_bytes(content)


def truncate(path, rng):
    content = path.read_bytes()
    path.write_bytes(content[: rng.randrange(max(1, len(content)))])


def empty(path, rng):
    path.write_bytes(b"")


def remove(path, rng):
    path.unlink()


HARMS = (flip_a_bit, truncate, empty, remove)


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
