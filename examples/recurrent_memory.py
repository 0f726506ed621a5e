"""Train a recurrent DQN on a task that needs memory, from sequences with stored recurrent state.

python examples/recurrent_memory.py --seed 0
python examples/recurrent_memory.py --seed 0 --no-memory

The agent sees one of four cues, walks down a noisy corridor, and scores 1 if it then opens the cue's door.
Without memory it can only guess, and scores 0.25.
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import fastbuf

DOORS = 4
OBS_SIZE = DOORS + 2  # the cue, a flag for standing at the doors, and noise
STATE_SIZE = 32
NUM_ENVS = 16
BATCH_SIZE = 64
WINDOW = 8  # shorter than the longest corridors, where only the stored state can carry the cue
TARGET_PERIOD = 20  # updates between copies to the target network


class Corridors:
    """Envs that each start a new corridor, of 4 to 12 steps, as soon as one ends."""

    def __init__(self, count, seed):
        self.rng = np.random.default_rng(seed)
        self.cue, self.left = np.zeros(count, int), np.zeros(count, int)
        self.obs = self._advance(np.ones(count, bool))

    def step(self, action):
        ended = self.left == 0
        reward = (ended & (action == self.cue)).astype(np.float32)
        self.obs = self._advance(ended)
        return reward, ended

    def _advance(self, new):
        self.cue = np.where(new, self.rng.integers(DOORS, size=len(new)), self.cue)
        self.left = np.where(new, self.rng.integers(3, 12, size=len(new)), self.left - 1)
        cue = np.eye(DOORS)[self.cue] * new[:, None]
        return np.column_stack([cue, self.left == 0, self.rng.uniform(-1, 1, len(new))]).astype(np.float32)


class Agent(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory
        self.gru = nn.GRU(OBS_SIZE, STATE_SIZE, batch_first=True)
        self.head = nn.Linear(STATE_SIZE, DOORS)

    def forward(self, obs, state):
        """From (B, T, ...) observations and the state before them: Q-values and the state after each."""
        if self.memory:
            states, _ = self.gru(obs, state[None])
        else:  # every step starts from a blank state
            states = self.gru(obs.reshape(-1, 1, OBS_SIZE))[0].reshape(*obs.shape[:2], STATE_SIZE)
        return self.head(states), states

    @torch.no_grad()
    def act(self, obs, state):
        values, states = self(torch.as_tensor(obs)[:, None], state)
        return values[:, 0].argmax(1).numpy(), states[:, 0]


def train(updates, memory, seed):
    spaces = fastbuf.Field((OBS_SIZE,)), fastbuf.Field((), "int64")
    extras = {"state": fastbuf.Field((STATE_SIZE,))}  # the recurrent state before the step
    buffer = fastbuf.ReplayBuffer(5_000, *spaces, extras=extras, num_envs=NUM_ENVS, gamma=0.9, seed=seed)

    torch.manual_seed(seed)
    rng, envs, agent = np.random.default_rng(seed), Corridors(NUM_ENVS, seed + 1_000), Agent(memory)
    target = copy.deepcopy(agent)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2, foreach=True)

    state = torch.zeros(NUM_ENVS, STATE_SIZE)
    for update in range(1, updates + 1):
        obs = envs.obs
        action, next_state = agent.act(obs, state)
        action = np.where(rng.random(NUM_ENVS) < 0.3, rng.integers(DOORS, size=NUM_ENVS), action)
        reward, terminated = envs.step(action)
        # After a termination envs.obs is the next corridor's, which is harmless: the discount there is 0.
        buffer.add(obs, action, reward, envs.obs, terminated, state=state)
        state = next_state * torch.as_tensor(~terminated)[:, None]

        # (B, T, ...) tensors. A window that runs past its episode's end is padded, with `valid` False.
        batch = buffer.sample_sequences(BATCH_SIZE, WINDOW, boundary="pad")
        values, states = agent(batch.obs, batch.state[:, 0])
        with torch.no_grad():
            best = target(batch.next_obs, states[:, 0])[0].amax(2)
        td = batch.reward + batch.discount * best - values.gather(2, batch.action[..., None]).squeeze(2)
        optimizer.zero_grad()
        td[batch.valid].square().mean().backward()
        optimizer.step()
        # Stored states go stale as the network learns, so write the new ones back. Padding is skipped.
        buffer.update(batch.ids[:, 1:], state=states[:, :-1])
        if update % TARGET_PERIOD == 0:
            target.load_state_dict(agent.state_dict())
        if update % 250 == 0:
            print(f"update {update}: {evaluate(agent, seed + 2_000):.0%} right doors")
    return agent


def evaluate(agent, seed, episodes=1_000):
    """Return the greedy policy's mean return over fresh episodes, one in each env."""
    envs, state = Corridors(episodes, seed), torch.zeros(episodes, STATE_SIZE)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        action, state = agent.act(envs.obs, state)
        reward, terminated = envs.step(action)
        returns += reward * running
        running &= ~terminated
    return returns.mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=1_000, help="each follows one step of every env")
    parser.add_argument("--no-memory", action="store_true", help="forget the state after every step")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    score = evaluate(train(args.updates, not args.no_memory, args.seed), args.seed + 3_000)
    print(f"success rate: {score:.3f} (1000 fresh episodes; guessing gets 0.25)")


if __name__ == "__main__":
    main()
