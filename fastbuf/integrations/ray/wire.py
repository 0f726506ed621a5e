"""Messages as plain bytes, which Ray passes on as they are.

Its own serializer takes longer over a dozen small arrays than a shard takes to draw them. Large arrays
travel beside the bytes, so that Ray can put them in shared memory with no further copy.
"""

import pickle
from typing import Any, TypeAlias

import numpy as np

from fastbuf.arrays import Array

Message: TypeAlias = bytes | tuple[bytes, list[Array]]

_LARGE_BYTES = 1 << 16


def encode(value: Any) -> Message:
    large: list[Array] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        large.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    data = pickle.dumps(value, 5, buffer_callback=is_small)
    return (data, large) if large else data


def decode(message: Message) -> Any:
    data, large = (message, []) if isinstance(message, bytes) else message
    return pickle.loads(data, buffers=large)
