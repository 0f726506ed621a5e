"""Clone a behaviour from a robomimic-style file, with observation history and action chunks.

python examples/clone_chunks.py --seed 0
python examples/clone_chunks.py --seed 0 --history 1

A puck slides without friction and has to come to rest on a goal. Only its position is observed, so a policy
needs more than one observation to know how hard to brake.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import h5py
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import fastbuf

EPISODE = 48
CHUNK = 8  # actions that the policy predicts at once
EXECUTED = 4  # of them, before it looks again
BATCH_SIZE = 256


class Pucks:
    """A batch of tasks."""

    def __init__(self, rng, count):
        self.position, self.goal = rng.uniform(-1, 1, (2, count, 2))
        self.velocity = np.zeros((count, 2))

    def observe(self):
        return {"position": np.float32(self.position), "goal": np.float32(self.goal)}

    def step(self, action):
        """Returns which pucks rest on their goal."""
        self.velocity = self.velocity + 0.04 * np.clip(action, -1, 1)
        self.position = self.position + self.velocity
        miss, speed = (np.linalg.norm(v, axis=1) for v in (self.position - self.goal, self.velocity))
        return (miss < 0.05) & (speed < 0.01)


def write_demos(path, rng, count=300):
    """As robomimic has them: no next observations, and `dones` on every success step."""
    pucks, rows = Pucks(rng, count), []
    for _ in range(EPISODE):
        obs = {f"obs/{key}": value for key, value in pucks.observe().items()}
        action = np.clip(1.5 * (pucks.goal - pucks.position) - 10 * pucks.velocity, -1, 1)
        success = pucks.step(action + rng.normal(0, 0.05, action.shape))
        rows.append(obs | {"actions": np.float32(action), "rewards": 1.0 * success, "dones": 1 * success})
    with h5py.File(path, "w") as file:
        for name in rows[0]:
            for number, column in enumerate(np.stack([row[name] for row in rows], 1)):
                file[f"data/demo_{number}/{name}"] = column


def load(path, seed):
    with warnings.catch_warnings(action="ignore", category=fastbuf.DatasetWarning):  # it is printed instead
        # flags="last" keeps a demo whole after its first success, and keep_last keeps its last action.
        buffer = fastbuf.load_dataset(path, flags="last", keep_last=True, seed=seed)
    print(buffer.dataset_report)
    return buffer


def features(obs):
    """From observations of shape (B, history, 2): the way to the goal, and the moves between them."""
    positions, goals = torch.as_tensor(obs["position"]), torch.as_tensor(obs["goal"])
    return torch.cat([goals[:, -1] - positions[:, -1], 10 * positions.diff(dim=1).flatten(1)], 1)


def loss_on(buffer, policy, history, batch_size):
    # The drawn step comes after its history. Before a demo's first step, that one repeats.
    now, fields = history - 1, {"obs": history, "action": None}
    batch = buffer.sample_sequences(batch_size, CHUNK, before=now, boundary="edge", fields=fields)
    errors = policy(features(batch.obs)).view(-1, CHUNK, 2) - batch.action[:, now:]
    return errors[batch.valid[:, now:]].square().mean()  # a chunk may run past its demo's end


@torch.no_grad()
def success_rate(policy, history, seed, count=500):
    pucks = Pucks(np.random.default_rng(seed), count)
    seen = [pucks.observe()] * history
    for _ in range(EPISODE // EXECUTED):
        latest = {key: np.stack([obs[key] for obs in seen[-history:]], 1) for key in seen[0]}
        chunk = policy(features(latest)).view(-1, CHUNK, 2).numpy()
        for step in range(EXECUTED):
            success = pucks.step(chunk[:, step])
            seen.append(pucks.observe())
    return success.mean()


def train(demos, held_out, history, updates, seed):
    """Returns the policy, and rows of update, validation loss and success rate."""
    torch.manual_seed(seed)
    policy = nn.Sequential(
        nn.Linear(2 * history, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2 * CHUNK)
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    curve = []
    for update in range(updates + 1):
        if update:
            optimizer.zero_grad()
            loss_on(demos, policy, history, BATCH_SIZE).backward()
            optimizer.step()
            schedule.step()
        if update % max(updates // 20, 1) == 0:
            with torch.no_grad():
                loss = loss_on(held_out, policy, history, 2048).item()
            curve.append((update, loss, success_rate(policy, history, seed + 1_000)))
            print("update {}: validation loss {:.4f}, {:.0%} at rest on the goal".format(*curve[-1]))
    return policy, np.array(curve)


def plot(curve, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve[:, 0], curve[:, 2])
    left.set(xlabel="updates", ylabel="success rate", ylim=(-0.02, 1.02))
    right.semilogy(curve[:, 0], curve[:, 1])
    right.set(xlabel="updates", ylabel="loss on the validation split")
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--history", type=int, default=2, help="how many observations the policy sees")
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--plot", default="clone_chunks.png", help="where to save the learning curves")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # more threads only slow down a network this small
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "demos.hdf5"
        write_demos(path, np.random.default_rng(args.seed))
        demos, held_out = load(path, args.seed).split(0.1)
    print(f"held out: {len(held_out.episodes())} demos of {len(held_out):,} steps")
    policy, curve = train(demos, held_out, args.history, args.updates, args.seed)
    plot(curve, args.plot)
    print(f"learning curves: {args.plot}")
    print(f"success rate: {success_rate(policy, args.history, args.seed + 2_000):.3f} (500 fresh tasks)")


if __name__ == "__main__":
    main()
