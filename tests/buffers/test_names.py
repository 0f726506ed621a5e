"""Names that a read adds, and names that callers get wrong."""

import pickle
import re

import numpy as np
import pytest
from support import listed, make_buffer, make_replay, played

import fastbuf
from fastbuf import Field, Goals


def with_extra(backend, name):
    buffer, t = make_replay(backend, extras={name: Field()}), np.arange(4)
    buffer.extend(t, t, t, t + 1, t == 3, **{name: t + 50})
    return buffer


@pytest.mark.parametrize("name", ["goal", "goal_ids", "goal_steps", "lengths"])
def test_an_extra_never_stands_in_for_what_a_read_adds(backend, name):
    buffer = pickle.loads(pickle.dumps(with_extra(backend, name)))
    read = (lambda each: each.sample_episodes(1)) if name == "lengths" else lambda each: Goals(each).sample(1)
    with pytest.raises(ValueError, match=f"adds '{name}'") as caught:
        read(buffer)
    assert listed(buffer.column(name)) == [50, 51, 52, 53]
    line = re.search(r"fastbuf\.load_dataset.*\)", str(caught.value))[0]
    renamed = eval(line[:-1] + ", output='numpy')", {"fastbuf": fastbuf, "buffer": buffer})
    assert listed(renamed.column(f"my_{name}")) == [50, 51, 52, 53]
    assert read(renamed)[name].max() <= 4


def test_a_pickle_of_goals_over_such_an_extra_opens_and_is_refused_when_sampled():
    with pytest.raises(ValueError, match="adds 'goal'"):
        Goals(with_extra("numba", "goal"))
    goals = Goals(played("numba"))
    goals._buffer = with_extra("numba", "goal")  # as earlier releases allowed
    opened = pickle.loads(pickle.dumps(goals))
    with pytest.raises(ValueError, match="adds 'goal'"):
        opened.sample(1, fields=["obs"])


@pytest.mark.parametrize("name", ["source", "relabeled", "valid", "is_first", "ids", "weight", "steps"])
def test_other_added_names_cannot_be_declared(name):
    with pytest.raises(ValueError, match=name):
        with_extra("numba", name)


def test_a_records_own_valid_is_never_true_in_padding(backend):
    buffer = make_buffer(backend, fields={"x": Field(), "valid": Field((), "bool")}, num_envs=1)
    buffer.extend(x=[1, 2], valid=[True, True])
    assert listed(buffer.get_sequences(0, 3).valid) == [True, True, False]
    assert listed(buffer.get_sequences(0, 3, boundary="edge", fields=["x"]).x) == [1, 2, 2]
    with pytest.raises(ValueError, match="boundary='pad'"):
        buffer.get_sequences(0, 3, boundary="edge")


def test_a_missing_field_lists_the_fields_and_done_names_its_replacement():
    batch = played("numba").sample(2)
    with pytest.raises(AttributeError, match=r"'next_obs'.*batch\.discount.*terminated \| batch\.truncated"):
        _ = batch.done
    with pytest.raises(KeyError, match=r"'next_obs'.*batch\.discount"):
        batch["dones"]
    with pytest.raises(AttributeError, match=r"no 'state'. It has \['obs', .*\]\.$"):
        _ = batch.state


@pytest.mark.parametrize("method", ["add", "extend"])
def test_a_record_given_as_a_dict_names_the_fix(method):
    buffer = make_buffer("numba")
    with pytest.raises(
        TypeError, match=re.escape(f"{method}(x=...), or for a dict buffer.{method}(**record)")
    ):
        getattr(buffer, method)({"x": 1})
    assert len(buffer) == 0
