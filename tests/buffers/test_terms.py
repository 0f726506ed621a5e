"""`Terms`: flat observations come back as they went in, and each reading is stored once."""

import copy
import pickle
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, assert_same_state, held, host, make_replay, term_steps

import fastbuf
from fastbuf import BufferWarning, Field, Goals, Mix, Prioritized, Terms
from fastbuf.checkpoint.info import describe
from fastbuf.parallel import Inbox

TERMS = Terms([3, 1, 4, 2], [4, 4, 1, 2])
FLAT = Field((24,))
EVEN = Terms([3, 5], 3)


def pair(backend, steps=60, **options):
    """A buffer with terms, and one that holds the same steps whole."""
    buffers = [make_replay(backend, 100, FLAT, num_envs=3, frame_stack=s, **options) for s in (TERMS, None)]
    for step in islice(term_steps(TERMS, 3), steps):
        for buffer in buffers:
            buffer.add(*step)
    return buffers


@pytest.mark.parametrize("store_as", [None, "float16", "bfloat16"])
@pytest.mark.parametrize(
    "read",
    [
        held,
        lambda buffer: buffer.sample((2, 300), n_step=3),
        lambda buffer: buffer.sample_sequences(9, 4, before=2, boundary="pad", time_major=True),
        lambda buffer: buffer.sample_sequences(9, 20, boundary="edge", last_obs=True),
        lambda buffer: buffer.sample_episodes(2),
        lambda buffer: Goals(buffer).sample(40),
        lambda buffer: Mix([(buffer, 1), (buffer, 2)]).sample(40),
        lambda buffer: buffer.column("next_obs"),
        lambda buffer: buffer.to_dict(),
        lambda buffer: held(buffer.split(0.5)[1], fields=["obs", "next_obs", "timestep"]),
    ],
)
def test_every_read_equals_that_of_whole_observations(backend, store_as, read):
    buffer, whole = pair(backend, store_as=store_as)
    assert_same(read(buffer), host(read(whole)))


def test_each_reading_is_stored_once_and_each_reset_adds_one_observation(backend):
    terms = Terms([3, 3, 3, 29, 29, 29], 5)
    buffer = make_replay(backend, 4000, Field((480,)), num_envs=8, frame_stack=terms)
    steps = list(islice(term_steps(terms, 8, resets=0.01), 500))
    for step in steps:
        buffer.add(*step)
    assert buffer.stats()["pooled"] == sum(step[4].sum() for step in steps[:-1]) > 20
    assert buffer.nbytes < 4000 * (96 * 4 + 64) + 2 * 2**18 + 2**16  # with two pages of the pool


def noisy(step):
    rng = np.random.default_rng(int(step[2][0] * 2**24))
    return [step[0], *step[1:3], step[3] + rng.normal(0, 0.01, step[3].shape).astype(np.float32), step[4]]


def reordered(order):
    return lambda step: [step[0][:, order], *step[1:3], step[3][:, order], step[4]]


BY_STEP = np.hstack([np.arange(9).reshape(3, 3), np.arange(9, 24).reshape(3, 5)])


@pytest.mark.parametrize("store_as", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("terms", "change", "cause"),
    [
        (Terms([5, 3], 3), list, "term 0 is the first that does not shift"),
        (Terms([3, 2, 3], 3), list, "term 1 is the first that does not shift"),
        (EVEN, noisy, "terms [0, 1] change from step to step, as when noise"),
        (EVEN, reordered(np.r_[BY_STEP[::-1, :3].ravel(), BY_STEP[::-1, 3:].ravel()]), "newest first"),
        (EVEN, reordered(BY_STEP.ravel()), "Pass frame_stack=3 in place of Terms"),
        (EVEN, lambda step: [*step[:3], -step[3], True], "from after the reset"),
    ],
)
def test_a_history_that_does_not_go_on_is_exact_and_gets_its_cause(backend, store_as, terms, change, cause):
    buffer, whole = (
        make_replay(backend, 100, FLAT, num_envs=4, frame_stack=stack, store_as=store_as)
        for stack in (terms, None)
    )
    steps = list(map(change, islice(term_steps(EVEN, 4), 20)))
    with pytest.warns(BufferWarning, match=f"saves no memory.*{re.escape(cause)}") as warned:
        [each.add(*step) for step in steps for each in (buffer, whole)]
    assert len(warned) == 1
    assert_same(held(buffer), held(whole))


@pytest.mark.parametrize("store_as", [None, "float16", "bfloat16"])
def test_copies_keep_the_options_and_go_on_alike(backend, store_as, tmp_path):
    buffer = pair(backend, store_as=store_as, priority=Prioritized())[0]
    buffer.save(tmp_path / "buffer.npz")
    copies = [copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    copies += [fastbuf.load(tmp_path / "buffer.npz", backend=where) for where in (backend, "numba")]
    for step in islice(term_steps(TERMS, 3), 60, 70):
        for each in (buffer, *copies):
            each.add(*step)
    for each in copies:
        assert f"frame_stack={TERMS}" in repr(each)
        assert ("store_as" in repr(each)) == bool(store_as)
        assert_same_state(each, buffer)


@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({}, {"frame_stack": TERMS}),
        ({}, {"frame_stack": TERMS, "store_as": "float16", "capacity": 37}),
        ({"frame_stack": TERMS}, {"frame_stack": 1}),
        ({"frame_stack": TERMS}, {"store_as": "bfloat16"}),
    ],
)
def test_load_converts_as_if_the_buffer_had_always_been_so(backend, envs, saved, loaded, tmp_path):
    options = {"obs": FLAT, "num_envs": envs, "priority": Prioritized(beta_increment=0.1), "n_step": 2}
    old, twin = (
        make_replay("numba", 100, **options, **saved),
        make_replay(backend, **{"capacity": 100} | options | saved | loaded),
    )
    steps, rng = term_steps(TERMS, envs or 1), np.random.default_rng(0)

    def play(count, *buffers):
        for step in islice(steps, count):
            more = {"priority": rng.random(), "has_next": rng.random() > 0.03}
            ends = rng.random() < 0.05
            for buffer in buffers:
                buffer.add(*step, **more)
                buffer.sample(2)
                if ends:
                    buffer.end_episode()

    play(130, old, twin)
    old.save(tmp_path / "buffer.npz")
    buffer = fastbuf.load(tmp_path / "buffer.npz", backend=backend, **loaded)
    for _ in range(2):
        for read in (held, lambda b: b.column("timestep"), lambda b: b.sample_sequences(9, 3)):
            assert_same(read(buffer), host(read(twin)))
        assert buffer.stats()["pooled"] <= twin.stats()["pooled"]
        assert (buffer.beta, buffer.max_priority) == (twin.beta, twin.max_priority)
        play(9, buffer, twin)


def test_load_converts_episodes_that_were_added_whole_and_out_of_order(backend, tmp_path):
    old, steps = make_replay("numba", 60, FLAT, num_envs=3), [term_steps(TERMS, 1, seed=e) for e in range(3)]
    for env, count in [(2, 30), (0, 1), (1, 1), (0, 20), (2, 1), (1, 9), (2, 14)]:
        old.extend(*map(np.concatenate, zip(*islice(steps[env], count), strict=True)), env_id=env)
    old.save(tmp_path / "buffer.npz")
    buffer = fastbuf.load(tmp_path / "buffer.npz", backend=backend, frame_stack=TERMS)
    for options in ({"n_step": 4}, {"fields": ["env_id", "timestep"]}):
        assert_same(held(buffer, **options), held(old, **options))
    with pytest.warns(BufferWarning, match="does not shift"):
        fastbuf.load(tmp_path / "buffer.npz", backend=backend, frame_stack=Terms([1, 5], 4))


def test_load_converts_to_channels_last(backend, tmp_path):
    old, frames = make_replay("numba", 8, Field((2, 2, 6), "uint8")), np.arange(80).reshape(2, 2, 20)
    for t in range(0, 12, 2):
        old.add(frames[..., t : t + 6], 0, 0, frames[..., t + 2 : t + 8], False)
    old.save(tmp_path / "buffer.npz")
    buffer = fastbuf.load(tmp_path / "buffer.npz", backend=backend, frame_stack=3, frame_axis=-1)
    assert_same_state(buffer, old)


def stored():
    """What tests/fixtures/checkpoint_v3_terms.npz was saved from."""
    obs = dict.fromkeys(["exact", "float16", "bfloat16"], FLAT)
    halves = {"float16": "float16", "bfloat16": "bfloat16"}
    buffer = make_replay("numba", 12, obs, num_envs=2, frame_stack=TERMS, store_as=halves)
    # Each value tells its place in its term and its time. The step from 5 to 7 does not shift.
    age = np.concatenate([np.arange(n).repeat(w) for w, n in zip(TERMS.widths, TERMS.steps, strict=True)])
    place = np.concatenate([np.tile(np.arange(w), n) for w, n in zip(TERMS.widths, TERMS.steps, strict=True)])
    for t, later in [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 7), (7, 8), (20, 21), (21, 22)]:
        sides = [np.outer([1, -1], at + age + place / 7) for at in (t, later)]
        buffer.add(dict.fromkeys(obs, sides[0]), [t, t], [0, 1], dict.fromkeys(obs, sides[1]), t == 7)
    return buffer


def test_the_stored_file_opens_whole(backend):
    path = Path(__file__).parents[1] / "fixtures" / "checkpoint_v3_terms.npz"
    assert_same_state(fastbuf.load(path, backend=backend), stored())
    assert re.search(r"obs/float16 +float32 as float16 +\(24,\) in 4 frames of 4 terms", describe(path, True))


def test_load_dataset_takes_both_options(backend):
    buffer, whole = pair(backend, store_as="float16")
    options = {"frame_stack": TERMS, "store_as": "float16", "backend": backend, "output": "numpy"}
    loaded = fastbuf.load_dataset(pair(backend)[1].to_dict(), **options)
    assert_same(loaded.to_dict(), whole.to_dict())
    assert loaded.nbytes < 1.2 * buffer.nbytes


def test_an_inbox_passes_terms_on_and_its_writer_refuses_what_cannot_be_rounded(backend):
    buffer, whole = pair(backend, steps=0, store_as="float16")
    with Inbox(buffer) as inbox, inbox.writer(range(3)) as writer:
        for step in islice(term_steps(TERMS, 3), 20):
            for each in (writer, whole):
                each.add(*step)
        for dtype in ("float32", "float64"):
            with pytest.raises(ValueError, match="obs is stored as float16, which cannot hold"):
                writer.add(np.full((3, 24), 65520, dtype), *step[1:])
        inbox.drain()
    assert_same(buffer.to_dict(), whole.to_dict())


def test_terms_take_arrays_and_are_values():
    assert Terms(np.array([3, 5]), np.int64(3)) == Terms(iter([3, 5]), (3, 3)) == eval(repr(EVEN))
    assert eval(repr(TERMS)) == pickle.loads(pickle.dumps(TERMS)) != EVEN


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((8, 3), TypeError, "widths must be a list"),
        (({3, 5}, 3), TypeError, "widths must be a list"),
        (([], 3), ValueError, "1 to 1,024 terms"),
        ((range(1, 10**12), 3), ValueError, "1 to 1,024 terms"),
        (([3, 0], 3), ValueError, "each of widths"),
        (([(3,), (5,)], 3), TypeError, "each of widths"),
        (([3, 5], [3, 0]), ValueError, "1 for a term without history"),
        (([3, 5], [3]), ValueError, "2 widths, but 1 steps"),
    ],
)
def test_bad_terms_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Terms(*arguments)


@pytest.mark.parametrize(
    ("obs", "options", "message"),
    [
        (Field((25,)), {}, r"describes 24 values in a row, but obs has shape \(25,\). List every term"),
        (Field((8,)), {}, "divide each by its steps"),
        (Field((3, 8)), {}, "Flatten it"),
        ({"policy": FLAT, "critic": Field((30,))}, {}, r"obs\['critic'\].*name the leaves"),
        (Field((900,)), {"frame_stack": Terms([300], 3), "compress": True}, "Name the leaves to compress"),
    ],
)
def test_terms_that_do_not_fit_are_refused_with_the_fix(obs, options, message):
    with pytest.raises(ValueError, match=message):
        make_replay("numba", 8, obs, **{"frame_stack": EVEN} | options)
