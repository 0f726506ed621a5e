"""The buffer that people write by hand: an array for each field, a sum tree, and no checks."""

import numpy as np
import torch

from ..data import ALPHA, BETA
from .base import ColumnContender


class Adapter(ColumnContender):
    def __init__(self, setup):
        super().__init__(setup)
        self.arrays = self.empty_arrays()
        self.position = 0
        self.rng = np.random.default_rng(0)
        if setup.prioritized:
            self.depth = (setup.capacity - 1).bit_length()
            self.tree = np.zeros(2 << self.depth)  # node i has the children 2i and 2i + 1

    def fill(self):
        super().fill()
        if self.setup.prioritized:
            self.tree[1 << self.depth :][: self.setup.capacity] = 1
            for level in reversed(range(self.depth)):
                children = self.tree[2 << level : 4 << level]
                self.tree[1 << level : 2 << level] = children[::2] + children[1::2]

    def add(self, packed):
        if self.setup.num_envs == 1:
            self._write(self.position, packed, 1)
        else:
            self.extend(packed)

    def extend(self, packed):
        count = len(packed["reward"])
        rows = slice(self.position, self.position + count)
        if rows.stop > self.setup.capacity:
            rows = np.arange(rows.start, rows.stop) % self.setup.capacity
        self._write(rows, packed, count)

    def sample(self, size):
        return self._read(self.rng.integers(self.setup.capacity, size=size))

    def sample_prioritized(self, size):
        tree = self.tree
        mass, nodes = self.rng.random(size) * tree[1], np.ones(size, np.int64)
        for _ in range(self.depth):
            nodes *= 2
            left = tree[nodes]
            go_right = mass >= left
            mass -= left * go_right
            nodes += go_right
        weight = tree[nodes].astype(np.float32) ** -BETA
        return self._read(nodes - (1 << self.depth)), torch.from_numpy(weight / weight.max()), nodes

    def update_priorities(self, nodes, error):
        tree = self.tree
        tree[nodes] = (error.numpy() + 1e-6) ** ALPHA
        for _ in range(self.depth):
            total = tree[nodes] + tree[nodes ^ 1]
            nodes = nodes >> 1
            tree[nodes] = total

    def _write(self, rows, columns, count):
        for name, array in self.arrays.items():
            array[rows] = columns[name]
        self.position = (self.position + count) % self.setup.capacity

    def _read(self, rows):
        # `take` is several times quicker than `array[rows]` on short rows.
        return self.batch({name: torch.from_numpy(a.take(rows, axis=0)) for name, a in self.arrays.items()})
