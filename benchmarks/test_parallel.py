"""Steps per second from two actor processes into a prioritized buffer, while the learner samples.

The target is 3 times the steps of cpprb's MPPrioritizedReplayBuffer and of a multiprocessing.Queue.
"""

from contextlib import ExitStack, closing
from statistics import median

import pytest

from fastbuf import Field

from .actors import Load, ThroughInbox, ThroughQueue, WithCpprb
from .timing import CLOCK

ROUNDS, TURN_SECONDS = 5, 0.3
CONTENDERS = {"Inbox": ThroughInbox, "cpprb": WithCpprb, "Queue": ThroughQueue}
LOADS = {
    "state": Load(Field((17,)), None, 100_000, 256),
    "state_16_envs": Load(Field((17,)), 16, 100_000, 256),
    "atari": Load(Field((4, 84, 84), "uint8"), None, 5_000, 32, frame_stack=4),
}
# A learner that samples without a break, and one that waits 2 ms after each batch, as for a GPU.
PAUSES = {"busy": 0.0, "paced": 0.002}


@pytest.fixture(scope="module", params=LOADS)
def contenders(request):
    pytest.importorskip("cpprb")
    with ExitStack() as stack:
        made = {
            name: stack.enter_context(closing(cls(LOADS[request.param]))) for name, cls in CONTENDERS.items()
        }
        for contender in made.values():
            assert all(contender.ready.acquire(timeout=60) for _ in contender.actors)
            contender.turn(TURN_SECONDS)
        yield made


@pytest.mark.benchmark(group="actors: seconds for a million steps through an Inbox", timer=CLOCK.read)
@pytest.mark.parametrize("learner", PAUSES)
def test_actors(benchmark, record_property, contenders, learner):
    turns = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            turns[name].append(contender.turn(TURN_SECONDS, PAUSES[learner]))

    steps = {name: median(steps for steps, _ in rates) for name, rates in turns.items()}
    batches = {name: median(batches for _, batches in rates) for name, rates in turns.items()}
    assert min(*steps.values(), *batches.values()) > 0
    for name in contenders:
        record_property(f"steps/s with {name}, beside {batches[name]:,.0f} batches/s", steps[name])
    for peer in ("cpprb", "Queue"):
        record_property(f"times the steps of {peer} (target: 3)", steps["Inbox"] / steps[peer])
    CLOCK.play(benchmark, [1e6 / rate for rate, _ in turns["Inbox"]])
