"""Plain NumPy and torch versions of the calls in `fastbuf.classic`, with no checks."""

import numpy as np
import torch


class Ring:
    """Five columns, in a library's own arrays. Subclasses spell their adds out, as hand-written code does."""

    def __init__(self, library, capacity, widths, dtype="float32"):
        self.library, self.capacity, self.position, self.size = library, capacity, 0, 0
        self.columns = [library.zeros((capacity, width), dtype=getattr(library, dtype)) for width in widths]
        self.a, self.b, self.c, self.d, self.e = (*self.columns, None, None, None)[:5]
        self.random = np.random.default_rng(0)

    def draw(self, count, high=None):
        if self.library is torch:
            return torch.randint(high or self.size, (count,))
        return self.random.integers(high or self.size, size=count)

    def rows(self, indices):
        if self.library is torch:
            return [column[indices] for column in self.columns]
        return [torch.from_numpy(column.take(indices, 0)) for column in self.columns]


class Transitions(Ring):
    def add(self, a, b, c, d, e):
        i = self.position
        self.a[i], self.b[i], self.c[i], self.d[i], self.e[i] = a, b, c, d, e
        self.position, self.size = (i + 1) % self.capacity, max(self.size, i + 1)

    def sample(self, count):
        return self.rows(self.draw(count))

    def sample_with_weights(self, count):
        indices = self.draw(count)
        return *self.rows(indices), torch.as_tensor(indices), torch.ones(count)

    def sample_by_key(self, count, key):
        import jax

        indices = np.asarray(jax.random.randint(key, (count,), 0, self.size))
        return [jax.numpy.asarray(column.take(indices, 0)) for column in self.columns]

    def sample_windows(self, count, length):
        """Draw again while a window holds an ending before its last step. The last column has the flags."""
        steps = self.library.arange(length)
        starts = self.draw(count, self.size - length + 1)
        while (bad := self.e[starts[:, None] + steps[:-1], 0].any(1) != 0).any():
            starts[bad] = self.draw(int(bad.sum()), self.size - length + 1)
        return self.rows(starts[:, None] + steps)


class Prioritized(Transitions):
    def __init__(self, library, capacity, widths, alpha, beta):
        super().__init__(library, capacity, widths)
        self.priorities, self.alpha, self.beta = library.ones(capacity, dtype=library.float32), alpha, beta

    def add(self, a, b, c, d, e):
        self.priorities[self.position] = self.priorities.max()
        super().add(a, b, c, d, e)

    def sample(self, count):
        masses = self.priorities[: self.size] ** self.alpha
        indices = self.draw_by(masses, count)
        weights = masses[indices] ** -self.beta
        weights = torch.as_tensor(weights / weights.max())[:, None]
        return *self.rows(indices), torch.as_tensor(indices), weights

    def draw_by(self, masses, count):
        sums = self.library.cumsum(masses, 0, dtype=self.library.float64)
        return self.library.searchsorted(sums, self.library.asarray(self.random.random(count)) * sums[-1])

    def update_priorities(self, indices, priorities):
        if self.library is np:
            indices, priorities = indices.numpy(), priorities.numpy()
        self.priorities[indices] = priorities


class UsualPrioritized(Prioritized):
    """Draws with `choice`, as most such buffers do. That also checks and normalises the probabilities."""

    def draw_by(self, masses, count):
        return self.random.choice(self.size, count, p=masses / masses.sum())


class Pairs(Ring):
    def append(self, state, action):
        i = self.position
        self.a[i], self.b[i] = state, action
        self.position, self.size = (i + 1) % self.capacity, max(self.size, i + 1)

    def sample(self, count):
        indices = self.draw(count)
        states, actions = self.rows(indices)
        return states, actions.requires_grad_(), np.asarray(indices)

    def replace(self, indices, actions):
        self.b[indices] = actions.detach() if self.library is torch else actions.detach().numpy()


class Steps(Ring):
    def __init__(self, capacity, widths):
        super().__init__(np, capacity, widths, "float64")
        self.c, self.d = np.zeros(capacity), np.zeros(capacity, np.uint8)
        self.columns = [self.a, self.b, self.c, self.d]

    def add_sample(self, obs, act, rwd, end):
        i = self.position
        self.a[i], self.b[i], self.c[i], self.d[i] = obs, act, rwd, end
        self.position, self.size = (i + 1) % self.capacity, max(self.size, i + 1)

    def get_batch(self, count):
        indices = (self.position - self.size + self.draw(count, self.size - 1)) % self.capacity
        columns = [column.take(indices, 0) for column in self.columns]
        return *columns, self.a.take(indices + 1, 0, mode="wrap")
