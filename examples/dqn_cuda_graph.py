"""Train a DQN on thousands of torch envs, with the whole update in one CUDA graph.

python examples/dqn_cuda_graph.py --seed 0    # without a GPU, the same calls run one by one on the CPU
"""

import argparse
import copy

import torch
from torch import nn

import fastbuf

BATCH_SIZE = 256
UPDATES_A_STEP = 4
TAU = 0.05  # how far the target network moves towards the Q-network in an update
TIME_LIMIT = 50
OBS_SIZE, ACTIONS = 4, 4


class Pucks:
    """Push a sliding puck to the middle of a table. An observation is its position and velocity."""

    def __init__(self, count, device):
        self.pushes = 0.1 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]], device=device)
        self.age = torch.zeros(count, device=device)
        self.obs = self.starts()

    def starts(self):
        return 1.4 * torch.rand(len(self.age), OBS_SIZE, device=self.age.device) - 0.7

    def step(self, action):
        """Return where each action led. `self.obs` then has a new start for each episode that ended."""
        velocity = self.obs[:, 2:] + self.pushes[action]
        position = self.obs[:, :2] + 0.1 * velocity
        next_obs, distance = torch.cat([position, velocity], 1), position.abs().amax(1)
        terminated, truncated = distance > 1, self.age + 1 >= TIME_LIMIT
        ended = terminated | truncated
        # Masks, since picking out the envs that ended would wait for the GPU.
        self.obs = torch.where(ended[:, None], self.starts(), next_obs)
        self.age = (self.age + 1) * ~ended
        return 1 - distance, next_obs, terminated, truncated


def captured(function):
    """Return a function that replays, in one launch, all that `function` gives the GPU."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):  # first calls set things up, such as Adam's state, which a graph must not repeat
            function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def train(steps, num_envs, device, seed):
    on_gpu = device == "cuda"
    buffer = fastbuf.ReplayBuffer(
        num_envs * 128,
        fastbuf.Field((OBS_SIZE,)),
        fastbuf.Field((), "int64"),
        num_envs=num_envs,
        n_step=3,
        gamma=0.95,
        priority=fastbuf.Prioritized(beta=0.4, beta_increment=0.6 / max(1, steps * UPDATES_A_STEP)),
        backend="cupy" if on_gpu else "numba",
        seed=seed,
    )
    torch.manual_seed(seed)
    envs = Pucks(num_envs, device)
    hidden = [nn.Linear(OBS_SIZE, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    q = nn.Sequential(*hidden, nn.Linear(64, ACTIONS)).to(device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=2e-3, foreach=True, capturable=on_gpu)

    def update():
        batch = buffer.sample(BATCH_SIZE)  # each replay draws anew, from all that has been added by then
        with torch.no_grad():
            goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
        td = goal - q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        optimizer.zero_grad()
        (batch.weight * td**2).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, td.detach())
        with torch.no_grad():
            for old, new in zip(target.parameters(), q.parameters(), strict=True):
                old.lerp_(new, TAU)

    for step in range(steps):  # nothing in this loop reads a value back from the GPU
        obs = envs.obs
        explore = torch.rand(num_envs, device=device) < max(0.1, 1 - 2 * step / steps)
        action = torch.where(explore, torch.randint(ACTIONS, (num_envs,), device=device), greedy(q, obs))
        buffer.add(obs, action, *envs.step(action))
        if on_gpu and step == 0:
            buffer.prepare_capture()
            update = captured(update)
        for _ in range(UPDATES_A_STEP):
            update()
    buffer.check()  # a bad value on the GPU, such as a NaN priority, is raised here at the latest
    return q


@torch.no_grad()
def greedy(q, obs):
    return q(obs).argmax(1)


def evaluate(q, device, episodes=500):
    """Return the greedy policy's mean return over fresh episodes, one in each env."""
    envs = Pucks(episodes, device)
    returns, running = torch.zeros(episodes, device=device), torch.ones(episodes, device=device)
    for _ in range(TIME_LIMIT):
        reward, _, terminated, _ = envs.step(greedy(q, envs.obs))
        returns += reward * running
        running *= ~terminated
    return returns.mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400, help="steps of each env")
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--device", choices=["cuda", "cpu"], help="by default, cuda if there is a GPU")
    args = parser.parse_args(argv)
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # more threads only slow down a network this small
    score = evaluate(train(args.steps, args.envs, device, args.seed), device)
    print(f"evaluation return: {score:.1f} (mean of 500 fresh episodes; random play gets about 9)")


if __name__ == "__main__":
    main()
