"""The hand-written call signatures."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from support import listed

from fastbuf import EmptyBufferError, classic

STATES = Box(-np.inf, np.inf, (2,))


@pytest.fixture
def place(backend):
    return {"backend": backend, "device": "cpu", "seed": 0}


def described(tensors):
    return [(str(tensor.dtype).removeprefix("torch."), *tensor.shape) for tensor in tensors]


def test_replay_memory_keeps_the_newest_rows_in_any_input_form(place, torch):
    memory = classic.ReplayMemory(2, 1, 3, **place)
    forms = [list, np.array, lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True)]
    for i in range(5):
        assert (memory.idx, memory.full, memory.capacity, len(memory)) == (i % 3, i >= 3, 3, min(i, 3))
        form = forms[i % 3]
        memory.append(form([i, -i]), form([2 * i]), 3 * i, form([i + 1, 0]), i / 8)
    batch = states, actions, rewards, next_states, masks = memory.sample(64)
    assert described(batch) == [("float32", 64, width) for width in (2, 1, 1, 2, 1)]
    i = states[:, :1]
    assert set(listed(i[:, 0])) == {2, 3, 4}
    assert listed(torch.cat([actions, rewards, next_states[:, :1], masks])) == listed(
        torch.cat([2 * i, 3 * i, i + 1, i / 8])
    )
    assert memory.device == torch.device("cpu")


def test_a_refused_add_names_the_argument_and_changes_nothing(place, torch):
    memory = classic.ReplayMemory(2, 1, 3, **place)
    with pytest.raises(ValueError, match=r"next_state has shape \(3,\)"):
        memory.append([0, 0], [0], 0, [0, 0, 0], 1)
    with pytest.raises(ValueError, match="mask is missing"):
        memory.append([0, 0], [0], 0, [0, 0], None)
    assert memory.idx == 0
    with pytest.raises(EmptyBufferError):
        memory.sample(1)


def test_diffusion_memory_writes_improved_actions_back(place, torch):
    memory = classic.DiffusionMemory(1, 2, 4, **place)
    for i in range(6):
        memory.append([i], [i, i])
    states, actions, idxs = memory.sample(64)
    assert (actions.is_leaf, actions.requires_grad, states.requires_grad) == (True, True, False)
    assert (type(idxs), idxs.shape) == (np.ndarray, (64,))
    actions.sum().backward()
    torch.optim.SGD([actions], lr=0.5).step()
    assert listed(memory.buffer.get(idxs).action) == listed(states.expand(64, 2))

    memory.append([6], [6, 6])  # takes the place of a row that was sampled
    memory.replace(idxs, actions)
    states, actions, _ = memory.sample(64)
    assert dict(zip(listed(states[:, 0]), listed(actions[:, 1]), strict=True)) == {
        3: 2.5,
        4: 3.5,
        5: 4.5,
        6: 6,
    }


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (Discrete(5), 3, ("int64", 8, 1)),
        (SimpleNamespace(n=5, shape=None), 3, ("int64", 8, 1)),
        (MultiDiscrete([5, 5]), [3, 3], ("int64", 8, 2)),
        (Box(0, 5, (3,), np.float64), [3.0] * 3, ("float32", 8, 3)),
    ],
)
def test_replay_buffer_gives_a_named_tuple_with_done_inverted(place, torch, space, action, expected):
    buffer = classic.ReplayBuffer(STATES, space, 2, **place)
    for i, done in enumerate([False, np.True_, torch.tensor(False)]):
        assert buffer.add([i, 0], action, i, done, [0, i]) is buffer
    assert (buffer.size, buffer.max_size, buffer.pointer) == (2, 2, 1)
    batch = buffer.sample(8)
    assert batch._fields == ("state", "action", "reward", "done", "next_state", "indices", "weights")
    state, scalar = ("float32", 8, 2), ("float32", 8, 1)
    assert described(batch) == [state, expected, scalar, scalar, state, ("int64", 8), ("float32", 8)]
    assert set(zip(listed(batch.reward[:, 0]), listed(batch.done[:, 0]), strict=True)) == {(1, 0), (2, 1)}
    assert listed(batch.state[:, 0]) == listed(batch.next_state[:, 1]) == listed(batch.indices)
    assert (set(listed(batch.weights)), set(listed(batch.action.flatten()))) == ({1}, {3})


def test_pixels_are_stored_as_bytes_and_sampled_as_floats(place, torch):
    buffer = classic.ReplayBuffer(Box(0, 255, (20, 20), np.uint8), Discrete(2), 100, **place)
    buffer.add(np.full((20, 20), 255, np.uint8), 0, 0, False, np.full((20, 20), 7, np.uint8))
    batch = buffer.sample(1)
    assert (batch.state.dtype, batch.state.mean(), batch.next_state.mean()) == (torch.float32, 255, 7)
    assert buffer.buffer.nbytes < 100 * 1000
    with pytest.raises(TypeError, match=r"fastbuf\.ReplayBuffer"):
        classic.ReplayBuffer(Dict(a=STATES), Discrete(2), 1)


def prioritized(place, size, rows, alpha=1.0, beta=0.5, beta_increment=0.0):
    buffer = classic.PrioritizedReplayBuffer(STATES, Discrete(2), size, alpha, beta, beta_increment, **place)
    for _ in range(rows):
        add(buffer)
    return buffer


def add(buffer):
    """Add a row, and return the priority that it got."""
    assert buffer.add([0, 0], 0, 0, False, [0, 0]) is buffer
    return listed(buffer.buffer.priorities(buffer.num_steps - 1))


def test_a_new_row_gets_the_largest_priority_held_and_at_least_one_until_full(place, torch):
    buffer = prioritized(place, 5, 1)
    for largest, expected in [(0.25, 1), (7, 7), (0.5, 1), (0.125, 1), (0.25, 0.25), (9, 9)]:
        buffer.update_priorities(buffer.buffer.ids(), 0.0625)
        buffer.update_priorities([buffer.num_steps - 1], [largest])
        assert add(buffer) == expected
    assert (buffer.num_steps, buffer.size, buffer.pointer) == (7, 5, 2)


def test_prioritized_draws_weights_and_beta(place, torch):
    buffer = prioritized(place, 4, 3, alpha=0.5, beta=0.5, beta_increment=0.375)
    buffer.update_priorities(torch.arange(3), torch.tensor([[1.0], [0.0], [16.0]], requires_grad=True))
    batch = buffer.sample(2000)
    assert described([batch.weights, batch.indices]) == [("float32", 2000, 1), ("int64", 2000)]
    assert dict(zip(listed(batch.indices), listed(batch.weights[:, 0]), strict=True)) == {0: 1, 2: 0.5}
    assert (batch.indices == 2).float().mean() == pytest.approx(0.8, abs=0.03)
    assert buffer.beta == 0.875
    buffer.sample(1)
    assert (buffer.beta, buffer.alpha, buffer.beta_increment) == (1, 0.5, 0.375)
    buffer.beta = 0
    assert set(listed(buffer.sample(50).weights[:, 0])) == {1}


def test_replay_mem_takes_the_next_added_obs_even_after_an_end(backend):
    memory = classic.ReplayMem(2, 1, 50, backend=backend, seed=0)
    obs = np.zeros(2)
    for i in range(70):
        obs[:] = i + 0.1  # one array, reused
        memory.add_sample(obs, [i], i + 0.3, i % 3 == 0)
    assert (memory.size, memory.memory_size) == (50, 50)
    batches = [memory.get_batch(50) for _ in range(20)]
    assert described(batches[0]) == [
        ("float64", 50, 2),
        ("float64", 50, 1),
        ("float64", 50),
        ("uint8", 50),
        ("float64", 50, 2),
    ]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in batches[0])
    assert not np.shares_memory(batches[0][0], batches[0][4])
    obs, act, rwd, end, next_obs = map(np.concatenate, zip(*batches, strict=True))
    i = act[:, 0]
    assert set(i) == set(range(20, 69))
    assert np.array_equal([obs[:, 0], rwd, end, next_obs[:, 1]], [i + 0.1, i + 0.3, i % 3 == 0, i + 1 + 0.1])


def test_replay_mem_draws_every_step_but_the_newest_equally_often():
    memory = classic.ReplayMem(1, 1, 4, seed=0)
    for t in range(6):
        memory.add_sample([t], [0], t, 0)
    steps = np.concatenate([memory.get_batch(4)[2] for _ in range(1500)]).astype(int)
    assert np.bincount(steps, minlength=6) == pytest.approx([0, 0, 2000, 2000, 2000, 0], rel=0.06)


@pytest.mark.parametrize(("size", "steps", "batch_size"), [(5, 0, 1), (5, 1, 1), (5, 3, 4), (1, 9, 1)])
def test_replay_mem_raises_with_too_few_steps(backend, size, steps, batch_size):
    memory = classic.ReplayMem(1, 1, size, backend=backend)
    for _ in range(steps):
        memory.add_sample([0], [0], 0, 0)
    with pytest.raises(ValueError, match="Add more"):
        memory.get_batch(batch_size)


def walk(memory, first, last, done=True):
    for i in range(first, last + 1):
        memory.add_transition([i], [2 * i], [i + 1], 3 * i, done and i == last)
    return memory


def test_transition_memory_samples_and_clears(place, torch):
    memory = walk(classic.TransitionMemory(1, 1, 3, **place), 0, 4)
    batch = states, actions, next_states, rewards, dones = memory.sample(32)
    assert described(batch) == [("float32", 32, 1)] * 5
    assert (len(memory), memory.maxlen, set(listed(states[:, 0]))) == (3, 3, {2, 3, 4})
    assert listed(torch.cat([actions, next_states, rewards, dones])) == listed(
        torch.cat([2 * states, states + 1, 3 * states, states == 4])
    )
    memory.clear()
    assert len(memory) == 0
    assert listed(walk(memory, 9, 9).sample(2).states) == [[9], [9]]


def test_transitions_are_read_and_assigned_by_name_or_position():
    batch = classic.Transitions(0, 1, 2, 3, 4)
    batch[0], batch["actions"], batch.next_states, batch[-1] = "a", "b", "c", "e"
    assert list(batch) == ["a", "b", "c", 3, "e"]
    assert (batch.states, batch[1], batch["next_states"], batch[3:], len(batch)) == (
        "a",
        "b",
        "c",
        (3, "e"),
        5,
    )
    with pytest.raises(KeyError, match="rewards"):
        batch["reward"] = 0
    with pytest.raises(IndexError):
        batch[5]


def test_the_same_key_and_contents_give_the_same_batch(place, jax):
    wrapped = walk(classic.JaxReplayMemory(1, 1, 8, **place), 0, 20)
    fresh = walk(classic.JaxReplayMemory(1, 1, 8, **place | {"seed": 1}), 13, 20)
    batch = wrapped.sample(100, jax.random.key(3))
    assert all(isinstance(array, jax.Array) for array in batch)
    assert described(batch) == [("float32", 100, 1)] * 5
    assert set(listed(batch.states[:, 0])) == set(range(13, 21))
    for memory, key in [(wrapped, jax.random.key(3)), (fresh, jax.random.PRNGKey(3))]:
        assert list(map(listed, memory.sample(100, key))) == list(map(listed, batch))
    assert listed(wrapped.sample(100, jax.random.key(4)).states) != listed(batch.states)
    assert listed(jax.jit(lambda batch: batch.rewards - batch.actions)(batch)) == listed(batch.states)
    fresh.clear()
    with pytest.raises(EmptyBufferError):
        fresh.sample(1, jax.random.key(0))


def test_sequential_memory_keeps_windows_inside_episodes(place, torch):
    memory = classic.SequentialMemory(1, 1, 9, **place)
    walk(walk(walk(memory, 0, 3), 4, 7, done=False), 20, 22)
    batch = memory.sample(100, 3)
    assert described(batch) == [("float32", 100, 3, 1)] * 5
    assert set(map(tuple, listed(batch.states[..., 0]))) == {(4, 5, 6), (5, 6, 7), (20, 21, 22)}
    states = batch.states
    assert listed(torch.cat(batch[1:])) == listed(
        torch.cat([2 * states, states + 1, 3 * states, states == 22])
    )
    with pytest.raises(EmptyBufferError, match="5 steps"):
        memory.sample(1, 5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda memory: pickle.loads(pickle.dumps(memory))])
def test_a_copy_goes_on_alone_as_the_original_would(place, torch, duplicate):
    original = prioritized(place, 8, 3)
    original.update_priorities([0, 1, 2], [0.5, 0.25, 0.125])
    twin = duplicate(original)
    assert (add(twin), original.size) == (1, 3)
    add(original)
    assert listed(twin.sample(20).indices) == listed(original.sample(20).indices)


def test_errors_name_the_arguments_of_the_adapter(torch):
    with pytest.raises(ValueError, match=r"^action_dim: .* got -1"):
        classic.ReplayMemory(2, -1, 4)
    memory = classic.SequentialMemory(2, 1)
    with pytest.raises(ValueError, match=r"^next_state has shape \(3,\)"):
        memory.add_transition([1, 2], 0, [1, 2, 3], 0, False)
    with pytest.raises(ValueError, match=r"^done .* 0\.5"):
        memory.add_transition([1, 2], 0, [1, 2], 0, 0.5)


ADDS = {
    "ReplayMemory": ((2, 1, 9), lambda m, x, done: m.append(x, [0], 0, x, 0.9 * (not done))),
    "ReplayBuffer": ((STATES, Discrete(2), 9), lambda m, x, done: m.add(x, 0, 0, done, x)),
    "PrioritizedReplayBuffer": (
        (STATES, Discrete(2), 9, 1, 1, 0),
        lambda m, x, done: m.add(x, 0, 0, done, x),
    ),
    "TransitionMemory": ((2, 1), lambda m, x, done: m.add_transition(x, [0], x, 0, done)),
    "SequentialMemory": ((2, 1), lambda m, x, done: m.add_transition(x, [0], x, 0, done)),
}


@pytest.mark.parametrize("name", ADDS)
def test_a_state_that_the_env_overwrites_is_refused_and_a_cached_one_is_not(place, torch, name):
    arguments, stay = ADDS[name]
    memory, cached, reused = getattr(classic, name)(*arguments, **place), np.ones(2), np.zeros(2)
    for state, done in [(cached, False), (cached, False), (reused, True)]:
        stay(memory, state, done)
    reused += 1
    stay(memory, reused, False)
    reused += 1
    for _ in range(2):
        with pytest.raises(ValueError, match=r"state = state\.copy\(\)"):
            stay(memory, reused, False)
    assert len(memory) == 4


def counting_mem(seed):
    memory = classic.ReplayMem(1, 1, 1000, seed=seed)
    for t in range(1000):
        memory.add_sample([t], [0], t, 0)
    return memory


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:.*DataLoader will create.*")
def test_replay_mem_draws_anew_in_each_dataloader_worker_and_epoch(torch, seed):
    memory = counting_mem(seed)

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (str(memory.get_batch(8)[2]) for _ in range(2))

    def epoch(torch_seed):
        options = {"multiprocessing_context": "fork", "generator": torch.Generator().manual_seed(torch_seed)}
        return list(torch.utils.data.DataLoader(Batches(), None, num_workers=2, **options))

    first = epoch(0)
    assert len({*first, *epoch(100)}) == 8
    assert seed is None or epoch(0) == first


def test_replay_mem_follows_the_seed_of_its_buffer():
    memory, first = counting_mem(3), counting_mem(3).get_batch(8)[2].tolist()
    for _ in range(2):
        assert memory.get_batch(8)[2].tolist() == first
        assert memory.get_batch(8)[2].tolist() != first
        memory.buffer.seed(3)
