"""Finite values that a float field cannot hold are refused, on every route into a buffer."""

import copy
import importlib
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from ray_support import LocalBuffer
from support import held, host, listed, make_buffer, make_replay

import fastbuf
from fastbuf import Field, classic
from fastbuf.parallel import Inbox

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::fastbuf.BufferWarning")

SPACE = Box(-np.inf, np.inf, (), np.float64)
FLOAT32_MAX = float(np.finfo("float32").max)
FLOAT32_EDGE, BFLOAT16_EDGE = 2.0**128 - 2.0**103, 2.0**128 - 2.0**119  # the least that round to infinity
BFLOAT16_MAX = 2.0**128 - 2.0**120

# A spec, the dtype of its inputs, values that it refuses, and the nearest that it takes, with what it stores.
CASES = {
    "float16": (Field((), "float16"), "float32", [1e5, -65520.0], {65519.0: 65504}),
    "float16 from integers": (Field((), "float16"), "int32", [100_000], {65519: 65504}),
    "float32": (Field(), "float64", [1e39, -FLOAT32_EDGE], {np.nextafter(FLOAT32_EDGE, 0): FLOAT32_MAX}),
    "bfloat16": (
        Field((), "bfloat16"),
        "float32",
        [-FLOAT32_MAX, BFLOAT16_EDGE],
        {BFLOAT16_EDGE - 2.0**104: BFLOAT16_MAX},
    ),
    "bfloat16 from float64": (Field((), "bfloat16"), "float64", [1e39, BFLOAT16_EDGE - 2.0**100], {1.001: 1}),
    "space": (
        SPACE,
        "float64",
        [1700000001.0, -(2.0**23) - 0.5, 1e39],
        {2.0**23 + 0.49: 2.0**23, 1700000000.25: 1.7e9, 2.0**100: 2.0**100},
    ),
    "space from integers": (SPACE, "int64", [1700000001, 2**24 + 1], {2**24 - 1: 2**24 - 1}),
}


class Routes:
    """Each method makes a buffer for `spec`, and gives it the 0-d array `x`, or one like it."""

    def __init__(self, request, backend, spec):
        self.request, self.backend, self.spec = request, backend, spec
        self.buffer, self.before = None, 0

    def stored(self):
        if not isinstance(self.buffer, LocalBuffer):
            self.buffer.check()
        return held(self.buffer)["action"][self.before :].reshape(-1)

    def records(self, **options):
        self.buffer = make_buffer(self.backend, fields={"action": self.spec}, **options)
        return self.buffer

    def steps(self, **options):
        self.buffer = make_replay(self.backend, action=self.spec, **options)
        return self.buffer

    def array(self, x):
        self.records().add(action=x)

    def python_scalar(self, x):
        self.records().add(action=x.item())

    def numpy_scalar(self, x):
        self.steps().add(0, x[()], 0, 1, False)

    def swapped_bytes(self, x):
        self.records().add(action=x.astype(x.dtype.newbyteorder()))

    def list(self, x):
        self.records().extend(action=[x.item()])

    def objects(self, x):
        self.records().extend(action=np.array([x.item()], object))

    def strided(self, x):
        self.records().extend(action=np.full(4, x)[::2])

    def long_extend(self, x):
        self.records().extend(action=np.append(np.zeros(10_000, x.dtype), np.full(8, x)))

    def block(self, x):
        zeros = np.zeros((2, 2))
        self.steps(num_envs=2).extend(zeros, np.full((2, 2), x), zeros, zeros + 1, True, env_id=None)

    def update(self, x):
        self.records().add(action=0)
        try:
            self.buffer.update([0], action=x[None])
        finally:
            self.before = int(held(self.buffer)["action"][0] == 0)

    def torch(self, x):
        self.records().add(action=self.request.getfixturevalue("torch").from_numpy(x))

    def jax(self, x):
        jax = self.request.getfixturevalue("jax")
        with jax.enable_x64(True):
            self.records().add(action=jax.numpy.asarray(x))

    def cupy(self, x):
        self.records().add(action=self.request.getfixturevalue("cupy").asarray(x))

    def cupy_rows(self, x):
        zeros, cupy = np.zeros(2), self.request.getfixturevalue("cupy")
        self.steps(num_envs=2).add(zeros, cupy.asarray(np.full(2, x)), zeros, zeros + 1, False)

    def cupy_update(self, x):
        self.update(self.request.getfixturevalue("cupy").asarray(x))

    def record(self, x):
        class Env(gym.Env):
            observation_space = action_space = SPACE

            def reset(self, *, seed=None, options=None):
                return np.zeros(()), {}

            def step(self, action):
                return np.ones(()), 0.0, False, False, {}

        env = fastbuf.record(Env(), self.steps())
        env.reset()
        env.step(x)

    def through_inbox(self, buffer, send, *envs):
        with Inbox(buffer) as inbox:
            try:
                send(inbox.writer(*envs))
            except ValueError:
                inbox.drain()
                raise
            try:
                inbox.drain()
            except ValueError:
                pytest.fail("the writer let it through")

    def inbox_array(self, x):
        self.through_inbox(self.records(), lambda writer: writer.add(action=x))

    def inbox_python_scalar(self, x):
        self.inbox_array(x.item())

    def inbox_numpy_scalar(self, x):
        self.inbox_array(x[()])

    def inbox_extend(self, x):
        self.through_inbox(self.records(), lambda writer: writer.extend(action=x[None]))

    def inbox_envs(self, x):
        step = np.zeros(2), np.full(2, x), np.zeros(2), np.ones(2), False
        self.through_inbox(self.steps(num_envs=2), lambda writer: writer.add(*step), [0, 1])

    def ray_writer(self, x):
        options = {"num_envs": 1, "shards": 1, "backend": self.backend, "output": "numpy"}
        self.buffer = LocalBuffer(8, Field(), self.spec, **options)
        self.request.addfinalizer(self.buffer.close)
        with pickle.loads(pickle.dumps(self.buffer.writer(0))) as writer:
            writer.add(0, x, 0, 1, False)

    def load_dataset(self, x):
        data = {"observations": [0.0], "actions": x[None], "rewards": [0.0], "next_observations": [1.0]}
        data = {name: np.array(column) for name, column in data.items()}
        data |= {"terminals": np.array([True]), "timeouts": np.array([False])}
        self.buffer = fastbuf.load_dataset(data, action_space=self.spec, backend=self.backend, output="numpy")


def routes():
    marks = {"torch": pytest.mark.with_torch, "jax": pytest.mark.with_torch, "cupy": pytest.mark.cuda}
    helpers = {"stored", "records", "steps", "through_inbox"}
    names = [name for name in vars(Routes) if name[0] != "_" and name not in helpers]
    return [pytest.param(name, marks=marks.get(name.partition("_")[0], ())) for name in names]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("route", routes())
def test_every_route_refuses_what_would_be_lost_and_takes_the_rest(request, backend, route, case):
    spec, dtype, refused, taken = CASES[case]
    for value in refused:
        run = Routes(request, backend, spec)
        with pytest.raises(ValueError, match=r"action .* cannot hold"):  # noqa: PT012 (it may be late)
            getattr(run, route)(np.array(value, dtype))
            run.buffer.check()
        assert run.buffer is None or not len(run.stored())
    for value, expected in (taken | ({} if "int" in dtype else {-np.inf: -np.inf, np.nan: np.nan})).items():
        run = Routes(request, backend, spec)
        getattr(run, route)(np.array(value, dtype))
        np.testing.assert_equal(run.stored()[-1], expected)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("space")])
def test_defaults(case):
    spec, dtype, refused, taken = CASES[case]
    name = case.partition(" ")[0]
    for value in refused:
        with pytest.raises(ValueError, match=f"^default is stored as {name}"):
            Field((), name, default=np.array(value, dtype))
    for value, expected in {**taken, np.inf: np.inf}.items():
        assert Field(spec.shape, name, default=value).default == expected


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", np.array(100_000, np.uint64)),
        ("float16", 2**70),
        ("float32", 10**40),
        ("bfloat16", 10**40),
    ],
)
def test_long_integers(backend, dtype, value):
    with pytest.raises(ValueError, match=r"^x is stored as .* it would become infinite"):
        make_buffer(backend, fields={"x": Field((), dtype)}).add(x=value)


@pytest.mark.parametrize("case", ["float16", "float32", "bfloat16", "space"])
@pytest.mark.parametrize("inbox", [False, True])
@pytest.mark.parametrize("size", [1, 5000])
def test_skipped_rows_and_numpys_settings_do_not_count(backend, case, inbox, size):
    spec, dtype, refused, _ = CASES[case]
    spec = Box(-1, 1, (size,), np.float64) if spec is SPACE else Field((size,), case)
    buffer = make_buffer(backend, fields={"x": spec}, num_envs=2)
    values = np.array([[np.finfo(dtype).smallest_subnormal], [refused[0]]], dtype).repeat(size, 1)
    with Inbox(buffer) if inbox else nullcontext() as box, np.errstate(all="raise"):
        target = box.writer([0, 1]) if inbox else buffer
        with pytest.raises(ValueError, match="cannot hold"):
            target.add(x=values)
        target.add(x=values, where=np.array([True, False]))
        target.add(x=values[[0, 0]])
        if inbox:
            box.drain()
    assert listed(held(buffer)["x"]) == [[0] * size] * 3


@pytest.mark.parametrize("dtype", ["float16", "float32", "bfloat16"])
def test_the_clip_that_the_error_shows_works(backend, dtype):
    buffer, x = (
        make_buffer(backend, fields={"x": Field((), dtype)}),
        np.array(-3.4e38 if dtype != "float32" else 1e39),
    )
    with pytest.raises(ValueError, match=r"np\.clip") as caught:
        buffer.add(x=x)
    buffer.add(x=eval(str(caught.value).partition("with ")[2].partition(", or")[0], {"np": np, "x": x}))
    assert np.isfinite(held(buffer)["x"]).all()


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("reward", "flag", "name"), [(1e39, 0.0, "reward_fn"), (5.0, 0.5, "terminated_fn")])
def test_what_hindsights_functions_return(request, backend, on_device, reward, flag, name):
    move = request.getfixturevalue("cupy").asarray if on_device else np.asarray
    spec = {"achieved_goal": Field(), "desired_goal": Field()}
    buffer = make_replay(backend, obs=spec)
    buffer.add(dict.fromkeys(spec, 0), 0, 7, dict.fromkeys(spec, 1), False)

    def sample(rewards, flags):
        rewards, flags = move(np.array(rewards)), move(np.array(flags))
        hindsight = fastbuf.Hindsight(buffer, lambda *_: rewards, terminated_fn=lambda *_: flags, ratio=1)
        return host(hindsight.sample(2))

    assert listed(sample([1700000001.0, np.inf], [0.0, 1.0])["reward"]) == [1.7e9, np.inf]
    batches = []
    with pytest.raises(ValueError, match=name):  # noqa: PT012 (it may be late)
        batches.append(sample([reward, 3.0], [flag, 0.0]))
        buffer.check()
    for batch in batches:
        assert (listed(batch["reward"]), listed(batch["relabeled"])) == ([7, 3], [False, True])


def test_observations_and_rewards(backend):
    buffer = make_replay(backend, obs={"clock": SPACE}, reward_space=Box(-1, 1, (2,), np.float64))
    advice = r"fastbuf\.Field\(\(\), 'float64'\) to keep .* fastbuf\.Field\(\(\), 'float32'\) to round"
    with pytest.raises(
        ValueError, match=rf"^next_obs\['clock'\] .* 1700000001\.0: .* 1700000000\.0\. .*{advice}"
    ):
        buffer.add({"clock": 0.0}, 0, [0, 0], {"clock": 1700000001.0}, False)
    with pytest.raises(ValueError, match=r"^reward is stored as float32"):
        buffer.add({"clock": 0.0}, 0, [0, 1e39], {"clock": 1.0}, False)
    buffer.add({"clock": 0.0}, 0, [0, 1700000001.0], {"clock": 1.0}, False)
    assert listed(held(buffer)["reward"]) == [[0, 1.7e9]]


@pytest.mark.parametrize(("dtype", "expected"), [("float64", 1700000001), ("float32", 1700000000)])
def test_a_declared_field_keeps_or_rounds(backend, dtype, expected):
    buffer = make_replay(backend, obs=Field((), dtype))
    buffer.add(1700000001.0, 0, 0, 0, False)
    assert listed(held(buffer)["obs"]) == [expected]


def test_classic_rounds_but_does_not_overflow(backend, torch):
    buffer = classic.ReplayBuffer(SPACE, SPACE, 4, backend=backend, device="cpu")
    with pytest.raises(ValueError, match=r"^state is stored as float32"):
        buffer.add(1e39, 0, 0, False, 0)
    batch = buffer.add(1700000001.0, 1700000001.0, 0, False, 0).sample(1)
    assert (buffer.size, batch.state.item(), batch.action.item()) == (1, 1.7e9, 1.7e9)


def test_sb3_keeps_float64_observations_and_refuses_the_rest(backend, torch):
    pytest.importorskip("stable_baselines3")
    space = Box(-np.inf, np.inf, (1,), np.float64)
    buffer = importlib.import_module("fastbuf.integrations.sb3").ReplayBuffer(
        4, space, space, backend=backend
    )
    clock, zero = np.array([[1700000001.0]]), np.zeros((1, 1))
    with pytest.raises(ValueError, match=r"(?s)^action .* Scale them"):
        buffer.add(zero, clock, clock, [0], [False], [{}])
    with pytest.raises(ValueError, match=r"^reward .* infinite"):
        buffer.add(zero, clock, zero, [1e39], [False], [{}])
    buffer.add(zero, clock, zero, [0], [False], [{}])
    assert (buffer.size(), buffer.sample(1).next_observations.item()) == (1, 1700000001)


def saved(buffer, folder):
    buffer.save(folder / "buffer.npz")
    return fastbuf.load(folder / "buffer.npz", output="numpy")


COPIES = {
    "pickle": lambda buffer, _: pickle.loads(pickle.dumps(buffer)),
    "deepcopy": lambda buffer, _: copy.deepcopy(buffer),
    "checkpoint": saved,
    "subset": lambda buffer, _: buffer.subset([0]),
    "fields": lambda buffer, _: make_replay(
        "numba", obs=buffer.fields["obs"], action=buffer.fields["action"]
    ),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_knows_which_fields_were_spaces(backend, tmp_path, how):
    buffer = make_replay(backend, obs=SPACE, action=Field())
    buffer.add(0, 0, 0, 1, True)
    twin = COPIES[how](buffer, tmp_path)
    twin.add(0, 1700000001.0, 0, 1, True)
    with pytest.raises(ValueError, match=r"^obs has a float64 space"):
        twin.add(1700000001.0, 0, 0, 1, True)


def test_the_spaces_of_a_batched_simulator_count_too():
    space = Box(-1, 1, (2, 3), np.float64)
    env = SimpleNamespace(observation_space=space, action_space=space, num_envs=2, get_wrapper_attr=None)
    buffer, zeros = fastbuf.ReplayBuffer.from_env(env, 4, output="numpy"), np.zeros((2, 3))
    with pytest.raises(ValueError, match=r"Field\(\(3,\), 'float64'\)"):
        buffer.add(zeros, zeros + 1700000001, [0, 0], zeros + 1, False)


def test_a_space_mixes_with_a_declared_float32(backend):
    parts = [make_replay(backend, obs=spec) for spec in (SPACE, Field())]
    for number, part in enumerate(parts):
        part.add(number, 0, 0, 2, False)
    assert parts[0].fields == parts[1].fields
    assert sorted(listed(fastbuf.Mix([(part, 0.5) for part in parts]).sample(2).obs)) == [0, 1]
