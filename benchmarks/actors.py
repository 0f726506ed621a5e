"""Actor processes that feed one prioritized learner, in three ways. This module loads no torch."""

import multiprocessing
import queue
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np

import fastbuf
from fastbuf.parallel import Inbox

CONTEXT = multiprocessing.get_context("spawn")
ACTORS = 2
ALPHA, BETA = 0.6, 0.4
BURST = 16  # adds between two looks at the signal


class Load(NamedTuple):
    obs: fastbuf.Field
    envs: int | None  # of each actor
    capacity: int
    batch_size: int
    frame_stack: int | None = None
    action: fastbuf.Field = fastbuf.Field((6,))


def steps_of(load, seed, length=64):
    """A loop of steps that continue each other, made in advance: the envs cost nothing."""
    rng, axis = np.random.default_rng(seed), () if load.envs is None else (load.envs,)
    if load.frame_stack:
        frames = rng.integers(256, size=(length, *axis, *load.obs.shape[1:]), dtype=np.uint8)
        obs = [np.stack([frames[(t + k) % length] for k in range(4)], len(axis)) for t in range(length)]
    else:
        obs = list(rng.standard_normal((length, *axis, *load.obs.shape), np.float32))
    reward, flag = (np.ones(axis, np.float32), np.zeros(axis, bool)) if axis else (1.0, False)
    action = rng.standard_normal((*axis, *load.action.shape), np.float32)
    return [(obs[t], action, reward, obs[(t + 1) % length], flag, flag) for t in range(length)]


def act(adder, end, load, seed, running, ready):
    add, steps = adder(end), cycle(steps_of(load, seed))
    ready.release()
    while True:
        if running.value:
            for step in islice(steps, BURST):
                add(*step)
        elif multiprocessing.parent_process().is_alive():
            sleep(0.02)
        else:
            return


class Contender:
    """`collect()` takes in what has arrived, `added()` counts it, and `learn()` samples and updates."""

    def __init__(self, load):
        self.load, self.stack = load, ExitStack()
        self.errors = np.random.default_rng(0).random(load.batch_size) + 0.1
        self.running, self.ready = CONTEXT.RawValue("b", 0), CONTEXT.Semaphore(0)
        self.actors = [
            CONTEXT.Process(
                target=act, args=(self.adder, end, load, seed, self.running, self.ready), daemon=True
            )
            for seed, end in enumerate(self.ends())
        ]
        for actor in self.actors:
            actor.start()
        rows = load.capacity // 10
        obs = np.zeros((rows, *load.obs.shape), load.obs.dtype)
        action, flags = np.zeros((rows, *load.action.shape), np.float32), np.zeros(rows, bool)
        for _ in range(10):  # full from the start, so that no page is touched for the first time in a turn
            self.fill(obs, action, np.zeros(rows, np.float32), obs.copy(), flags)

    def turn(self, seconds, pause=0.0):
        """Let the actors run, and return the steps and the batches of each second.

        Only steps that reached the buffer within the turn count. The rest are taken in after it.
        """
        batches, before, start = 0, self.added(), perf_counter()
        self.running.value = 1
        while (elapsed := perf_counter() - start) < seconds:
            self.collect()
            self.learn()
            batches += 1
            if pause:
                sleep(pause)
        steps = self.added() - before
        self.running.value = 0
        while True:
            added = self.added()
            sleep(0.03)
            self.collect()
            if self.added() == added:
                break
        assert all(actor.is_alive() for actor in self.actors)
        return steps / elapsed, batches / elapsed

    def close(self):
        for actor in self.actors:
            actor.terminate()
            actor.join()
        self.stack.close()


class WithFastbuf(Contender):
    def make_buffer(self):
        load = self.load
        self.buffer = fastbuf.ReplayBuffer(
            load.capacity,
            load.obs,
            load.action,
            num_envs=ACTORS * (load.envs or 1),
            frame_stack=load.frame_stack,
            priority=fastbuf.Prioritized(ALPHA, BETA),
            output="numpy",
        )
        self.count = 0
        return [list(range(i * (load.envs or 1), (i + 1) * (load.envs or 1))) for i in range(ACTORS)]

    def fill(self, *steps):
        self.buffer.extend(*steps)

    def added(self):
        return self.count

    def learn(self):
        self.buffer.update_priorities(self.buffer.sample(self.load.batch_size).ids, self.errors)


class ThroughInbox(WithFastbuf):
    def ends(self):
        groups = self.make_buffer()
        self.inbox = self.stack.enter_context(Inbox(self.buffer))
        return [self.inbox.writer(envs) for envs in groups]

    @staticmethod
    def adder(writer):
        return writer.add

    def collect(self):
        self.count += self.inbox.drain()


class ThroughQueue(WithFastbuf):
    """Each add is one message. The learner puts it into the same buffer as the inbox does."""

    def ends(self):
        self.groups = [np.array(envs) for envs in self.make_buffer()]
        self.queue = CONTEXT.Queue(1024)
        return [(self.queue, number) for number in range(ACTORS)]

    @staticmethod
    def adder(end):
        put, number = end[0].put, end[1]
        return lambda *step: put((number, step))

    def collect(self):
        with suppress(queue.Empty):
            for _ in range(1024):  # or the learner might never get to sample
                number, step = self.queue.get_nowait()
                self.count += len(self.buffer.add(*step, env_ids=self.groups[number]))


class WithCpprb(Contender):
    """Actors write straight into the shared buffer, and count their steps, since its size stops growing."""

    def ends(self):
        import cpprb

        obs = {"shape": self.load.obs.shape, "dtype": self.load.obs.dtype}
        flag = {"dtype": np.bool_}
        fields = {"obs": obs, "act": {"shape": self.load.action.shape}, "rew": {}, "next_obs": obs}
        fields |= {"terminated": flag, "truncated": flag}
        self.buffer = cpprb.MPPrioritizedReplayBuffer(self.load.capacity, fields, alpha=ALPHA, ctx=CONTEXT)
        self.calls = [CONTEXT.RawValue("q", 0) for _ in range(ACTORS)]
        return [(self.buffer, calls) for calls in self.calls]

    @staticmethod
    def adder(end):
        put, calls = end[0].add, end[1]

        def add(obs, act, rew, next_obs, terminated, truncated):
            put(obs=obs, act=act, rew=rew, next_obs=next_obs, terminated=terminated, truncated=truncated)
            calls.value += 1

        return add

    def fill(self, obs, act, rew, next_obs, flags):
        self.buffer.add(obs=obs, act=act, rew=rew, next_obs=next_obs, terminated=flags, truncated=flags)

    def collect(self):
        pass

    def added(self):
        return sum(calls.value for calls in self.calls) * (self.load.envs or 1)

    def learn(self):
        batch = self.buffer.sample(self.load.batch_size, beta=BETA)
        self.buffer.update_priorities(batch["indexes"], self.errors)
