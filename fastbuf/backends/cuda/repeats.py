"""Know a call that differs from an earlier one only in where its device arrays lie.

A training loop makes the same few calls for ever. Checking their inputs and building their launches takes
many times as long as queuing those, so it is done once.
"""

import sys
from collections.abc import Hashable
from typing import Any

from fastbuf._storage.protocol import Columns
from fastbuf._util.caches import BoundedCache
from fastbuf.backends.cuda.device import Device
from fastbuf.backends.cuda.intake import Call, DeviceIntake

_WIDEST_ITEM = 8


class Repeats:
    def __init__(self, device: Device, intake: DeviceIntake) -> None:
        self._device, self._array = device, device.cupy.ndarray
        self._defaults, self._flags = intake.defaults, intake.flags
        self._tensor: Any = ()  # torch's class, once torch is in use
        self._calls: BoundedCache[Call] = BoundedCache()

    def find(self, values: Columns, *purpose: Hashable) -> tuple[Call | None, Hashable, list[int]]:
        """The earlier call like this one if there was any, the key for `keep`, and each input's address.

        `purpose` is all that the launches depend on, besides the inputs and the stream.
        """
        parts: list[object] = [purpose, self._device.stream.ptr]
        addresses, tensor = self._defaults[: len(values)], self._tensor
        try:
            for column, value in enumerate(values):
                if value is None:
                    parts.append(None)
                elif isinstance(value, tensor):
                    addresses[column] = value.data_ptr()
                    parts.append((value.dtype, value.shape, value.stride(), value.device, value.is_neg()))
                elif type(value) is self._array:
                    data = value.data
                    addresses[column] = data.ptr
                    skew = data.ptr % _WIDEST_ITEM
                    parts.append((data.device_id, value.dtype, value.shape, value.strides, skew))
                elif type(value) is bool:
                    addresses[column] = self._flags + value
                    parts.append(value)
                else:
                    self._tensor = getattr(sys.modules.get("torch"), "Tensor", ())
                    return None, None, addresses
        except RuntimeError:  # a tensor without plain memory, such as a sparse one
            return None, None, addresses
        key = tuple(parts)
        call = self._calls.get(key)
        if call is not None and call.foreign:
            self._device.join_other_library()
        return call, key, addresses

    def keep(self, key: Hashable, call: Call) -> None:
        if key is not None and not call.keep:
            self._calls.keep(key, call)
