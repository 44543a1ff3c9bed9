"""Named random streams, so that no random draw depends on earlier draws."""

import hashlib


def derive_seed(*path: int | str) -> int:
    """Return a 63-bit seed for the stream named by `path`. Similar paths give unrelated seeds."""
    digest = hashlib.blake2b(repr(path).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
