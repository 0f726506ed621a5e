"""Every work, by the section of the report that shows it. To measure something new, add a row."""

from functools import partial

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete

from fastbuf.samplers import Distinct, Recent

from . import agents, episodes, fresh, ideal, jobs, loops
from .contenders import CONTENDERS, full_buffer
from .contenders.fastbuf import five_fields
from .data import Setup
from .measure import LIBRARY, Target, Work


def floats(count):
    return Box(-np.inf, np.inf, (count,), np.float32)


SMALL = Setup(floats(17), floats(6), 1_000_000)  # HalfCheetah
LARGE = Setup(floats(348), floats(17), 1_000_000)  # Humanoid
PRIORITIZED = SMALL.but(prioritized=True)
GOALS = SMALL.but(obs_space=Dict(observation=floats(25), achieved_goal=floats(3), desired_goal=floats(3)))
CARTPOLE = Setup(floats(4), Discrete(2), 100_000, episode_length=200)
ATARI = Setup(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6), 100_000, 8, frame_stack=4, save_memory=True)
SEQUENCES = SMALL.but(sampling="sequences")
HINDSIGHT = GOALS.but(sampling="hindsight", episode_length=50)  # Fetch

WIDE = Setup(floats(48), floats(12), 1_000_000, episode_length=100)  # a legged robot
PIXELS = Setup(
    Box(0, 255, (9, 84, 84), np.uint8), floats(6), 20_000, episode_length=500, frame_stack=3
)  # DMC
IMAGES = Setup(Box(0, 255, (96, 96, 3), np.uint8), floats(2), 20_000, episode_length=200)  # Push-T
SHORT = SMALL.but(episode_length=100)

ONLY_FASTBUF = ("fastbuf",)
TIMES = "\N{MULTIPLICATION SIGN}"


def all_but(name):
    """The largest set-ups leave out one contender, never a peer, to keep the run within 19 GB."""
    return tuple(other for other in CONTENDERS if other != name)


def faster(ratio, than=None):
    return (Target("faster", ratio, than),)


def called(size, loops, single):
    return partial(ideal.called, size=size, loops=loops, single=single)


def sample(name, title, setup, size, targets=Work.targets, reuse=False, **options):
    references = {
        "copy": partial(jobs.copy, size=size),
        "cold-copy": partial(jobs.copy, size=size, source_bytes=256 << 20),
    }
    if targets != Work.targets:
        references["ideal"] = partial(ideal.sample, size=size)
        if size <= 256 and setup.obs_space == SMALL.obs_space:  # larger batches may use threads
            references["called"] = called(size, "sample", partial(jobs.sample, size=1))
    job = partial(jobs.sample, size=size, reuse=reuse)
    return Work(name, title, setup, job, targets, references=references, **options)


def prioritized(size, ratio):
    title = f"prioritized sample + update {size}, 17 + 6 floats"
    job = partial(jobs.sample_prioritized, size=size)
    floor = called(size, "by_priority update_priorities", partial(jobs.sample_prioritized, size=1))
    options = {
        "references": {"ideal": partial(ideal.prioritized, size=size), "called": floor},
        "headline": True,
    }
    return Work(f"prioritized_{size}", title, PRIORITIZED, job, faster(ratio, LIBRARY), **options)


def large(name, title, size, **options):
    return sample(name, f"{title}, 348 + 17 floats", LARGE, size, contenders=all_but("Flashbax"), **options)


def atari(size, ratio):
    targets = (*faster(ratio, "cpprb"), Target("within", 1.1, "cold-copy"))
    title = f"sample {size}, Atari stacks"
    return sample(
        f"atari_sample_{size}", title, ATARI, size, targets, contenders=all_but("NumPy"), headline=True
    )


def add_envs(count, cached=False, **options):
    name, title = f"add_{count}_envs", f"add, {count} envs, 48 + 12 floats"
    if cached:
        name, title = f"cached_{count}_envs", "the same, from inputs in the cache"
    references = {} if cached else {"ideal": ideal.add}
    job = partial(jobs.add, cached=cached)
    return Work(name, title, WIDE.but(num_envs=count), job, references=references, **options)


def agent(name, title, setup, ratio, ours, headline=False, **others):
    return Work(name, title, setup, None, faster(ratio), (), {"fastbuf": ours, **others}, headline=headline)


def mixed(output):
    return agent(
        f"mix_{output}",
        f"`Mix.sample(256)`, {output}",
        SMALL,
        1.5,
        partial(agents.mix, output=output),
        NumPy=partial(agents.mix_by_hand, output=output),
        joined=partial(agents.mix_of_two_batches, output=output),
    )


def reading(**options):
    """From a buffer to a function that samples it with these options."""
    shape = options.pop("shape", 256)
    read = (lambda batch: [batch.reward]) if "fields" in options else five_fields
    return lambda buffer: lambda: jobs.touch(read(buffer.sample(shape, **options)))


def option(name, title, setup, make, target, plain, plain_setup=None):
    """One way of reading, against a plainer one."""

    def reference(own):
        other = plain_setup.but(capacity=own.capacity) if plain_setup else own
        return agents.job(plain(full_buffer("fastbuf", other).buffer))

    def job(buffer):
        return agents.job(make(buffer.buffer))

    return Work(name, title, setup, job, (Target(*target, "plain"),), ONLY_FASTBUF, {"plain": reference})


def twenty_calls(buffer):
    draw = reading()(buffer)
    return lambda: [draw() for _ in range(20)]


def minibatches(buffer):
    draw = reading(shape=(20, 256))(buffer)
    return lambda: list(zip(*[tensor.unbind() for tensor in draw()], strict=True))


def rewards(buffer):
    return lambda: buffer.column("reward")


def record(name, title, setup):
    return Work(name, title, setup, loops.record, references={"bare-env": loops.bare_env})


def scaling(curve, setup, job):
    return [
        Work(
            f"scale_{curve.split()[0]}_1e{power}",
            f"{curve}, {10**power:,} rows",
            setup.but(capacity=10**power),
            job,
            curve=curve,
        )
        for power in range(4, 8)
    ]


def draw(buffer):
    return jobs.sample_prioritized(buffer, 256, update=False)


def growth(name, title, setup, job):
    """fastbuf at 10M rows against itself at 1M."""
    return Work(
        f"{name}_10m",
        f"{title}, 10,000,000 rows",
        setup.but(capacity=10_000_000),
        job,
        (Target("within", 2, "at-1M"),),
        ONLY_FASTBUF,
        references={"at-1M": lambda setup: job(full_buffer("fastbuf", setup.scaled(0.1)))},
    )


def windows(size, length, adding=False):
    return partial(episodes.sequences, size=size, length=length, adding=adding)


def sequences(name, title, job, **options):
    targets = (*faster(5, "TorchRL"), *faster(1, "Flashbax"))
    contenders = ("fastbuf", "TorchRL", "Flashbax")
    return Work(name, f"{title}, 17 + 6 floats", SEQUENCES, job, targets, contenders, **options)


def relabel(buffer):
    return episodes.hindsight(buffer, 256)


def memory(name, title, setup, targets=(), **options):
    return Work(name, title, setup, targets=targets, measure=fresh.memory, **options)


def start_up(cache, seconds):
    measure = partial(fresh.start_up, warm=cache == "warm")
    title = f"import, construct, first add and sample; {cache} Numba cache"
    return Work(
        f"start_{cache}", title, SMALL, None, (Target("limit", seconds),), ONLY_FASTBUF, measure=measure
    )


RECENT, DISTINCT = reading(sampler=Recent(100_000)), reading(sampler=Distinct())
REWARD = reading(fields=["reward"])

# Neighbours with the same set-up share their buffers, which saves filling them again.
SECTIONS = {
    "Adding and sampling": [
        Work("small_add", "add one step, 17 + 6 floats", SMALL, jobs.add, headline=True),
        sample("small_sample_32", "sample 32, 17 + 6 floats", SMALL, 32, faster(2), headline=True),
        sample("small_sample_256", "sample 256, 17 + 6 floats", SMALL, 256, faster(3), headline=True),
        sample("small_sample_4096", "sample 4096, 17 + 6 floats", SMALL, 4096, faster(3.5), headline=True),
        sample(
            "three_step",
            "3-step sample 256, 17 + 6 floats",
            SMALL.but(n_step=3),
            256,
            faster(15, "SB3"),
            contenders=("fastbuf", "SB3"),  # the others do not sum rewards when they sample
            headline=True,
        ),
        prioritized(256, 8),
        prioritized(32, 5),
        large("large_sample_256", "sample 256", 256, targets=faster(2), headline=True),
        large("large_sample_4096", "sample 4096", 4096, targets=faster(2)),
        large("large_out_4096", "sample 4096 with `out=`", 4096, reuse=True),
        atari(32, 1.4),
        atari(256, 2),
    ],
    "Sequences and hindsight": [
        sequences("sequences_16x64", f"sequences 16 {TIMES} 64", windows(16, 64), headline=True),
        sequences("sequences_256x8", f"sequences 256 {TIMES} 8", windows(256, 8)),
        # Last of its set-up, because its adds leave an episode open.
        sequences(
            "sequences_after_add", f"add one step + sequences 16 {TIMES} 64", windows(16, 64, adding=True)
        ),
        Work(
            "hindsight_256",
            "hindsight sample 256, 50-step episodes",
            HINDSIGHT,
            relabel,
            faster(5, "SB3"),
            ("fastbuf", "SB3"),
            headline=True,
        ),
        Work(
            "hindsight_long",
            "hindsight sample 256, 1000-step episodes, 16 envs",
            HINDSIGHT.but(episode_length=1000, num_envs=16),
            relabel,
            (),
            ONLY_FASTBUF,
        ),
    ],
    "What users pass": [
        Work("add_float64", "add, float64 observations", SMALL, partial(jobs.add, form=jobs.as_float64)),
        Work("add_tensors", "add, torch tensors", SMALL, jobs.add_tensors),
        Work(
            "extend_1000",
            "extend by 1000 steps",
            SMALL,
            jobs.extend,
            references={"ideal": ideal.add},
            headline=True,
        ),
        Work(
            "extend_uncached",
            "the same, from inputs not in the cache",
            SMALL,
            partial(jobs.extend, copies=500),
        ),
        sample("small_out_256", "sample 256 with `out=`", SMALL, 256, reuse=True),
        Work("add_scalars", "add, Python scalars", CARTPOLE, partial(jobs.add, form=jobs.as_python)),
        Work("dict_add", "add, dict of 25 + 3 + 3 floats", GOALS, jobs.add),
        sample("dict_sample", "sample 256, dict of 25 + 3 + 3 floats", GOALS, 256),
        Work(
            "atari_add",
            "add, Atari stacks, one env, 20k rows",
            ATARI.but(num_envs=1, capacity=20_000),
            jobs.add,
        ),
        Work("add_8_envs", "add, 8 envs", SMALL.but(num_envs=8), jobs.add),
        Work("tensors_64_envs", "add, 64 envs, torch tensors", SMALL.but(num_envs=64), jobs.add_tensors),
        sample("sample_64_envs", "sample 256, 64 envs", SMALL.but(num_envs=64), 256),
        add_envs(128),
        add_envs(4096, headline=True),
        # Last of its set-up, because it leaves other steps in the buffers.
        add_envs(4096, cached=True),
    ],
    "Agents' batches": [
        mixed("torch"),
        mixed("jax"),
        agent(
            "rlpd",
            f"RLPD: 20 {TIMES} 256 from two buffers",
            SMALL,
            2,
            partial(agents.mix, shape=(agents.UTD, 256)),
            NumPy=partial(agents.mix_by_hand, calls=(agents.UTD,)),
        ),
        agent(
            "fast_td3",
            "FastTD3: 32,768 from 1024 envs, 3-step, 48 + 12 floats",
            WIDE.but(num_envs=1024, n_step=3),
            2,
            partial(agents.fast_td3, size=32_768),
            NumPy=partial(agents.n_step_by_hand, size=32_768, library=np),
            torch=partial(agents.n_step_by_hand, size=32_768, library=torch),
            ideal=partial(ideal.sample, size=32_768),
        ),
        agent(
            "drq",
            f"DrQ-v2: 256 of 9 {TIMES} 84 {TIMES} 84, 3-step",
            PIXELS.but(n_step=3),
            2,
            partial(agents.drq, size=256),
            NumPy=partial(agents.n_step_by_hand, size=256, library=np),
            ideal=partial(ideal.sample, size=256),
        ),
        agent(
            "td_mpc",
            f"TD-MPC2: 256 {TIMES} 3 of 9 {TIMES} 84 {TIMES} 84 with `last_obs`",
            PIXELS,
            3,
            agents.td_mpc,
            TorchRL=agents.td_mpc_in_torchrl,
        ),
        agent(
            "diffusion",
            f"Diffusion Policy: 64 {TIMES} (2 images, 16 actions)",
            IMAGES,
            1.2,
            agents.diffusion,
            NumPy=agents.diffusion_by_hand,
        ),
        agent(
            "qmix",
            "QMIX: 32 episodes of 100 steps",
            SHORT,
            1,
            agents.qmix,
            NumPy=agents.qmix_by_hand,
            ideal=partial(ideal.episodes, count=32),
            called=called(3200, "episodes", lambda one: agents.job(agents.whole_episodes(one.buffer, 1, 1))),
        ),
        agent(
            "ogbench",
            "OGBench: 1024 with goals",
            SMALL,
            2,
            agents.ogbench,
            NumPy=agents.ogbench_by_hand,
            ideal=partial(ideal.with_goals, size=1024),
            called=called(1024, "with_goals", lambda one: agents.job(agents.with_goals(one.buffer, 1))),
        ),
    ],
    "Ways of reading, against the plain way": [
        option("recent_256", "`Recent(100_000)`; `sample(256)`", SMALL, RECENT, ("within", 2), reading()),
        option("distinct_256", "`Distinct()`; `sample(256)`", SMALL, DISTINCT, ("within", 2), reading()),
        option(
            "shaped",
            "`sample((20, 256))`, unbound; 20 calls",
            SMALL,
            minibatches,
            ("faster", 1.5),
            twenty_calls,
        ),
        option(
            "one_field",
            '`sample(256, fields=["reward"])` of Atari; of small rows',
            ATARI,
            REWARD,
            ("within", 2),
            REWARD,
            SMALL,
        ),
        option(
            "column",
            '`column("reward")` of Atari; of small rows',
            ATARI,
            rewards,
            ("within", 2),
            rewards,
            SMALL,
        ),
    ],
    "With an env": [
        record("record_8_envs", "step and record, 8 CartPoles", CARTPOLE.but(num_envs=8)),
        record("record_1_env", "step and record, one CartPole", CARTPOLE),
        Work("train_dqn", "a whole DQN step", CARTPOLE, loops.train, targets=(), headline=True),
    ],
    "Cost by size": [
        *scaling("uniform sample 256", SMALL, partial(jobs.sample, size=256)),
        *scaling("prioritized sample + update 256", PRIORITIZED, partial(jobs.sample_prioritized, size=256)),
    ],
    "Ten times the rows": [
        growth("draw", "prioritized sample 256", PRIORITIZED, draw),
        growth("long_windows", f"sequences 16 {TIMES} 64", SEQUENCES, windows(16, 64)),
        growth("short_windows", f"sequences 256 {TIMES} 8", SEQUENCES, windows(256, 8)),
        growth("hindsight", "hindsight sample 256", HINDSIGHT, relabel),
        *[
            growth(name, f"add + {title}", SHORT, agents.with_adds(make))
            for name, title, make in [
                ("recent", "`Recent` 256", RECENT),
                ("distinct", "`Distinct` 256", DISTINCT),
                ("horizon", f"256 {TIMES} 3 with `last_obs`", agents.horizon),
                ("history", "64 sequences with history", agents.chunks),
                ("episodes", "32 episodes", agents.whole_episodes),
                ("goals", "1024 with goals", agents.with_goals),
            ]
        ],
    ],
    "Resident memory": [
        memory(
            "memory_atari",
            "memory a step, Atari stacks, 32k rows",
            ATARI.but(capacity=32_000),
            (Target("limit", 7300),),
            headline=True,
        ),
        memory("memory_small", "memory a step, 17 + 6 floats", SMALL.but(save_memory=True)),
    ],
    "Start-up": [start_up("warm", 1), start_up("cold", 15)],
}
