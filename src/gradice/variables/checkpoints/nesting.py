"""The limit on nesting in a checkpoint, which is checked before any recursive parser runs."""

import numpy as np

MAX_DEPTH = 200

_CHUNK_BYTES = 2**20
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def is_nested_too_deeply(text: bytes) -> bool:
    """Whether the JSON `text` has more than `MAX_DEPTH` levels of arrays and objects. It takes linear time."""
    delimiters = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _OTHER_BYTES)
    depth = quote_count = 0
    for start in range(0, len(delimiters), _CHUNK_BYTES):
        chunk = np.frombuffer(delimiters[start : start + _CHUNK_BYTES], np.uint8)
        quote_counts = quote_count + np.cumsum(chunk == ord('"'))
        changes = np.isin(chunk, list(b"[{")).astype(int) - np.isin(chunk, list(b"]}"))
        depths = depth + np.cumsum(np.where(quote_counts % 2, 0, changes))
        if depths.max() > MAX_DEPTH:
            return True
        depth, quote_count = int(depths[-1]), int(quote_counts[-1])
    return False
