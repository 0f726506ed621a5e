"""What the processes of test_inbox_processes.py run. It is kept apart so that they need not load pytest."""

import multiprocessing
import os
import signal
import sys
import time
from itertools import count

import numpy as np

from fastbuf.parallel import Inbox, InboxClosedError

WIDTH = 512


def step(t, env=0):
    """A step whose every value tells t, so that a torn one shows."""
    return np.full(WIDTH, t, np.float32), env, float(t), np.full(WIDTH, t + 1, np.float32), False


def send(writer, times):
    for t in times:
        writer.add(*step(t, writer.env_ids[0]), priority=t + 0.5)


def send_and_report(writer, steps, pipe):
    send(writer, range(steps))
    try:
        writer.add(np.zeros(3), *step(0)[1:])
    except ValueError as error:
        pipe.send((str(error), {"torch", "numba", "cupy", "gymnasium"} & set(sys.modules)))


def send_and_die(writer, times):
    send(writer, times)
    os.kill(os.getpid(), signal.SIGKILL)


def die_half_way(writer):
    class Fatal:
        def __array__(self, *args, **kwargs):
            os.kill(os.getpid(), signal.SIGKILL)

    send(writer, [0, 1])
    writer.add(*step(2)[:3], Fatal(), False)  # the reward, the flags and obs are in the ring by then


def send_for_ever(writer, returned, first=0):
    try:
        for t in count(first):
            send(writer, [t])
            returned.value = t + 1
    except InboxClosedError:
        pass


def send_and_linger(writer, times):
    send(writer, times)
    time.sleep(60)


def leave_a_child(writer, pipe):
    """Die with a child still running, as under an AsyncVectorEnv."""
    send(writer, [0])
    if not os.fork():
        pipe.poll(60)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def report_the_end(writer, steps, pipe):
    send(writer, range(steps))
    pipe.send("ready")
    pipe.recv()
    try:
        send(writer, [steps])
    except InboxClosedError as error:
        pipe.send(str(error))
    else:
        pipe.send("the add returned")


def learn_nothing(buffer, method, pipes):
    """A learner with one actor that has room in its ring, and one that has none."""
    with Inbox(buffer, ring_size=2, timeout=None) as inbox:
        for env, pipe in enumerate(pipes):
            arguments = inbox.writer(env), env + 1, pipe
            multiprocessing.get_context(method).Process(target=report_the_end, args=arguments).start()
        time.sleep(60)


def try_to_use(inbox, writer, pipe):
    for call in (inbox.drain, lambda: send(writer, [9])):
        try:
            call()
        except RuntimeError as error:
            pipe.send(str(error))
    inbox.close()
    writer.close()
