"""Tell torch and JAX how to take a batch apart, once the program has imported them."""

import sys
import threading
from importlib import import_module
from typing import Any

from fastbuf._util.untraced import tell_torch


class Registry:
    """Registers classes that have `items()`.

    A batch is built from those as keywords, and a `packed` class by `of(shape, items)`.
    """

    def __init__(self, cls: type, *packed: type) -> None:
        self._cls, self._packed = cls, packed
        self.waiting = ["torch.utils._pytree", "jax.tree_util"]
        """The modules that have not been told yet."""

    def register(self) -> None:
        """Tell those that are imported by now."""
        # Spelled out: given names from an attribute, torch.compile would recompile after every import.
        for name in ("torch.utils._pytree", "jax.tree_util"):
            if name in self.waiting and name in sys.modules:
                self._tell(name)

    def _tell(self, name: str) -> None:
        trees = import_module(name)  # which waits for a thread that is still importing it
        tell_torch()
        with _lock:
            if name not in self.waiting:
                return
            if name.startswith("jax"):
                trees.register_pytree_with_keys(self._cls, _with_keys(trees, tuple), self._build, _flatten)
            else:
                trees.register_pytree_node(
                    self._cls,
                    lambda batch: ([value for _, value in batch.items()], batch.keys()),
                    lambda values, names: self._build(names, values),
                    serialized_type_name=f"fastbuf.{self._cls.__name__}",
                    flatten_with_keys_fn=_with_keys(trees, list),  # `torch.export` saves the names as JSON
                )
            for cls in self._packed:
                _register_packed(trees, cls, name.startswith("jax"))
            self.waiting.remove(name)

    def _build(self, names: Any, values: Any) -> Any:
        return self._cls(**dict(zip(names, values, strict=True)))


_lock = threading.Lock()


def _flatten(batch: Any) -> tuple[list[Any], tuple[str, ...]]:
    return [value for _, value in batch.items()], tuple(batch.keys())


def _with_keys(trees: Any, names: type) -> Any:
    return lambda batch: ([(trees.GetAttrKey(name), value) for name, value in batch.items()], names(batch))


def _register_packed(trees: Any, cls: Any, is_jax: bool) -> None:
    sequence = tuple if is_jax else list

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        items = dict(node.items())
        context = sequence([sequence(node.shape), sequence(items)])
        return [(trees.GetAttrKey(name), value) for name, value in items.items()], context

    def build(context: Any, values: Any) -> Any:
        return cls.of(tuple(context[0]), dict(zip(context[1], values, strict=True)))

    if is_jax:
        trees.register_pytree_with_keys(cls, with_keys, build)
    else:
        trees.register_pytree_node(
            cls,
            lambda node: ([value for _, value in node.items()], with_keys(node)[1]),
            lambda values, context: build(context, values),
            serialized_type_name=f"fastbuf.{cls.__name__}",
            flatten_with_keys_fn=with_keys,
        )
