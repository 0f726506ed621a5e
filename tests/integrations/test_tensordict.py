"""`Batch.to_tensordict`, and TorchRL's own losses on it."""

import numpy as np
import pytest
from support import listed, make_replay, played, proportional

import fastbuf
from fastbuf import Field

pytest.importorskip("tensordict")


def walked(backend, obs=None, **options):
    buffer = make_replay(backend, 16, obs or Field((2,)), **{"output": "torch", "device": "cpu", **options})
    for t in range(12):
        here, there = ({key: [i, 1] for key in obs} if obs else [i, 1] for i in (t, t + 1))
        buffer.add(here, t % 3, t / 2, there, t == 3, t == 8)
    return buffer


def test_torchrl_dqn_loss_is_the_weighted_n_step_loss(backend, torch):
    modules, objectives = (pytest.importorskip(f"torchrl.{name}") for name in ("modules", "objectives"))
    buffer = walked(backend, n_step=3, priority=proportional(beta=1))
    buffer.update_priorities(np.arange(12), np.arange(1, 13))
    batch, q = buffer.sample(200), torch.nn.Linear(2, 3)
    assert set(listed(batch.ids)) == set(range(12))

    actor = modules.QValueActor(q, in_keys=["observation"], action_space="categorical")
    loss = objectives.DQNLoss(actor, action_space="categorical", delay_value=False, loss_function="l2")
    loss.make_value_estimator(gamma=buffer.gamma)
    data = batch.to_tensordict()
    actual = loss(data)["loss"]

    target = batch.reward + batch.discount * q(batch.next_obs).amax(1)
    squares = (q(batch.obs).gather(1, batch.action[:, None])[:, 0] - target).square()
    torch.testing.assert_close(data["td_error"][:, 0], squares)
    torch.testing.assert_close(actual, (batch.weight * squares).sum() / batch.weight.sum())
    buffer.update_priorities(data["index"], data["td_error"])
    assert listed(buffer.priorities(batch.ids)) == listed(data["td_error"][:, 0])


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_sequences_with_dict_observations_share_their_memory(backend, torch, output):
    obs, extras = {"pixels": Field((2,)), "state": Field((2,))}, {"hidden": (Field(default=0),)}
    batch = walked(backend, obs, extras=extras, output=output).sample_sequences(5, 4, boundary="pad")
    data = batch.to_tensordict()
    shapes = {key: tuple(value.shape[2:]) for key, value in data.items(True, True)}
    flags = [("next", name) for name in ("reward", "terminated", "truncated", "done")]
    assert data.batch_size == (5, 4)
    assert shapes == {
        **dict.fromkeys(["pixels", "state", ("next", "pixels"), ("next", "state")], (2,)),
        **dict.fromkeys([*flags, "is_init", "steps_to_next_obs"], (1,)),
        **dict.fromkeys(["action", "discount", "index", "priority_weight", ("hidden", "0")], ()),
        ("collector", "mask"): (),
    }
    assert listed(data["next", "done"][..., 0]) == listed(batch.terminated | batch.truncated)
    data["next", "state"].fill_(7)
    assert (batch.next_obs["state"] == 7).all()


def test_two_fields_under_one_key_are_refused(torch):
    batch = walked("numba", {"action": Field((2,))}).sample(1)
    with pytest.raises(ValueError, match="both go under the key"):
        batch.to_tensordict()


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("mixed", [False, True])
def test_done_follows_the_flags_when_a_batch_is_refilled(backend, torch, output, mixed):
    buffer = played(backend, output=output, device="cpu")
    source = fastbuf.Mix([(buffer, 1), (buffer, 1)]) if mixed else buffer
    batch = source.sample((2, 30))
    views, before = [batch.to_tensordict(), batch[1].to_tensordict()], listed(batch.terminated)
    source.sample((2, 30), out=batch)
    assert listed(views[0]["next", "done"][..., 0]) == listed(batch.terminated) != before
    assert listed(views[1]["next", "done"][..., 0]) == listed(batch.terminated[1])
