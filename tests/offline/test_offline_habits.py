"""Small habits of saving data, each of which must load as the clean form does or say what is unclear."""

import numpy as np
import pytest
from support import assert_same, held, listed

import fastbuf
from fastbuf import Field
from fastbuf.offline import DatasetWarning

pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")
VECTOR = {"reward_space": Field((2,))}


def load(source, **options):
    return fastbuf.load_dataset(source, output="numpy", **options)


def clean(steps, **changes):
    obs = np.arange(3.0 * steps + 3).reshape(-1, 3)
    columns = {"obs": obs[:-1], "next_obs": obs[1:], "action": np.ones((steps, 2)), "reward": np.ones(steps)}
    return columns | {"terminated": np.zeros(steps, bool)} | changes


@pytest.mark.parametrize("steps", [1, 3, 5])  # with 3, as many steps as an observation has numbers
def test_the_tuples_that_zip_gives_are_columns(steps):
    data = clean(steps)
    assert_same(held(load({name: tuple(column) for name, column in data.items()})), held(load(data)))


def test_groups_may_have_capitals():
    data = clean(3)
    after = data.pop("next_obs")
    groups = {"Next/obs": after, "Extras/cost": [4, 5, 6], "Infos/TimeLimit.truncated": [0, 1, 0]}
    rows = held(load(data | groups))
    assert_same(rows["next_obs"], after)
    assert (listed(rows["cost"]), listed(rows["truncated"])) == ([4, 5, 6], [False, True, False])


@pytest.mark.parametrize("steps", [1, 4])
def test_episodes_with_vector_rewards_may_be_lists(steps):
    data = clean(steps, reward=np.arange(2.0 * steps).reshape(-1, 2))
    lists = {name: column.tolist() for name, column in data.items()}
    assert_same(held(load([lists] * 2, **VECTOR)), held(load([data] * 2, **VECTOR)))


def test_vector_rewards_may_have_dummy_rows_or_be_absent():
    data = clean(3, reward=np.array([[np.nan, np.nan], [1, 2], [3, 4]]))
    del data["next_obs"]
    assert listed(load(data, alignment="dummy_row", max_episode_steps=np.inf, **VECTOR).column("reward")) == [
        [1, 2],
        [3, 4],
    ]
    assert listed(load(clean(2), keys={"reward": None}, **VECTOR).column("reward")) == [[0, 0]] * 2


def test_sources_of_one_row_each_get_a_warning():
    with pytest.warns(DatasetWarning, match="each reward as a scalar"):
        load([clean(1)] * 3)


def test_a_column_may_be_jaxs_bfloat16(jax):
    action = jax.numpy.full((3, 2), 1.5, jax.numpy.bfloat16)
    assert listed(load(clean(3, action=action)).column("action")) == [[1.5, 1.5]] * 3


def test_flags_that_fit_both_steps_and_episodes_are_refused_if_that_matters():
    with pytest.raises(ValueError, match="empty episodes"):
        load(clean(3, terminated=[0, 0, 1], sizes=[1, 2, 0]), keys={"lengths": "sizes"})
    assert len(load(clean(3, sizes=[1, 2, 0]), keys={"lengths": "sizes"})) == 3


@pytest.mark.parametrize("lengths", [(1, 3, 2), (3, 1, 2)])
def test_a_flag_for_each_episode_is_read_whichever_comes_first(lengths):
    groups = {f"ep_{i}": clean(steps, terminated=np.array([True])) for i, steps in enumerate(lengths)}
    assert listed(np.flatnonzero(load(groups).column("terminated"))) == listed(np.cumsum(lengths) - 1)
