"""`Buffer`: a ring of records."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from typing_extensions import Never

from fastbuf import _traced
from fastbuf._core.core import Core
from fastbuf._core.source import Place
from fastbuf._storage.schema import Records
from fastbuf._util.untraced import eager, traceable
from fastbuf.base import BaseBuffer
from fastbuf.priority import Prioritized


@eager
class Buffer(BaseBuffer):
    """Holds the newest `capacity` records, each with the same fields.

    Args:
        capacity: The number of records, below 2**31. A whole float such as `1e6` will do.
        fields: A dict of specs: `Field`s, Gymnasium spaces, or dicts and tuples of those.
        num_envs: The length of an env axis for `add`. Each env's records are then linked, for sequences.
        compress: Hold leaves of 1 KiB or more losslessly compressed, as `ReplayBuffer` does frames. For some
            fields: `{"image": True}`. Those cannot be updated.
        priority: `Prioritized(...)` to draw by priority, or None to draw uniformly.
        backend: Where the data lives: `"numba"` for host memory, or `"cupy"` for a GPU.
        output: What batches hold: `"torch"` tensors, or `"numpy"`, `"jax"` or `"cupy"` arrays.
        device: Where batches arrive. By default, where the data lives. It also picks the GPU of `"cupy"`.
        seed: Fixes the buffer's own random generator. No global generator is used.
        storage_dir: A folder for scratch files that hold the rows, for a buffer larger than memory.

    Raises:
        MemoryError: The buffer cannot fit this machine or container.
    """

    _core: Core[Records]

    def __init__(
        self,
        capacity: float,
        fields: Mapping[str, object],
        *,
        num_envs: int | None = None,
        compress: object = False,
        priority: Prioritized | None = None,
        backend: str = "numba",
        output: str = "torch",
        device: object = None,
        seed: int | None = None,
        storage_dir: "str | PathLike[str] | None" = None,
    ) -> None:
        place = Place(backend, output, device, storage_dir)
        schema = Records(fields, num_envs is not None, compress)
        self._core = Core(schema, capacity, num_envs, priority, place, seed)

    @traceable
    def add(self, *by_position: Never, priority: object = None, **fields: Any) -> Any:
        """Copy in one record, evicting the oldest if the buffer is full, and return its id.

        With `num_envs` it takes one record of each env, and `env_ids` and `where` as `ReplayBuffer.add` does.
        """
        if by_position:
            raise self._not_by_name("add")
        core = self._core
        if core.tracing_add():
            return _traced.write(Buffer.add, self, core.handle, {"priority": priority, **fields})
        if core.num_envs is None:
            return core.add(core.schema.values(fields, priority))
        env_ids, where = fields.pop("env_ids", None), fields.pop("where", None)
        return core.add(core.schema.values(fields, priority, env_ids, where), env_ids)

    def extend(self, *by_position: Never, priority: object = None, **fields: Any) -> Any:
        """Add many records, given along a leading axis, as if one by one. Returns their ids.

        With `num_envs` they are consecutive records of one env, which `env_id=` names. By default it is 0.
        With `env_id=None` they are a `(T, num_envs, ...)` block, which is added as by T calls of `add`.
        """
        if by_position:
            raise self._not_by_name("extend")
        core = self._core
        env = 0 if core.num_envs is None else fields.pop("env_id", 0)
        return core.extend(core.schema.values(fields, priority), env)

    def _not_by_name(self, method: str) -> TypeError:
        names = ", ".join(f"{name}=..." for name in self._core.schema.fields)
        return TypeError(
            f"{method} takes its fields by name: buffer.{method}({names}), or for a dict "
            f"buffer.{method}(**record)."
        )

    def _described(self) -> list[str]:
        options = {"num_envs": self._core.num_envs, "compress": self._core.schema.compress}
        return super()._described() + [f"{name}={value!r}" for name, value in options.items() if value]
