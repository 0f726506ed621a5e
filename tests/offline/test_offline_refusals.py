"""What `load_dataset` refuses, and the fix that it names."""

import numpy as np
import pytest
from test_offline import DONES, EVERY_OBS, d4rl, drq, load

NO_NEXT = "next_observations"
REFUSALS = {
    "lone done": (d4rl("terminals", "timeouts", done=DONES), {}, "only flag.*'terminated': 'done'.*'trunc"),
    "no flags": (d4rl("terminals", "timeouts"), {}, "'terminated': None"),
    "lone timeouts": (d4rl("terminals"), {}, "'terminated': None"),
    "flags disagree": (d4rl(masks=1 - DONES), {}, "disagree on whether row 4.*'done': 'terminals'"),
    "half a flag": (d4rl(terminals=DONES / 2), {}, "'terminals'.*row 1 holds 0.5"),
    "nan flag": (d4rl(timeouts=np.full(7, np.nan)), {}, "'timeouts'.*row 0 holds nan"),
    "two spellings": (d4rl(obs=np.zeros(7)), {}, "'observations', 'obs' could each be obs.*keys="),
    "no action": (d4rl("actions", u=np.zeros(7)), {}, "'u'.*keys={'action'"),
    "ogbench": (d4rl("rewards", "timeouts", NO_NEXT), {}, "format='ogbench'"),
    "final terminals": (d4rl("timeouts", NO_NEXT), {"alignment": "final_row"}, "'terminals' is the only"),
    "short column": (d4rl(rewards=np.zeros(6)), {}, "'rewards' has 6 rows, but 'actions' has 7"),
    "long obs": (d4rl(observations=np.zeros(8)), {}, "'observations' has 8 rows"),
    "one more obs": (d4rl(NO_NEXT, observations=np.zeros(8)), {}, "one more row.*alignment='next_row'"),
    "two more obs": (d4rl(NO_NEXT, observations=np.zeros(9)), {}, "expected 7, or 10"),
    "uneven parts": (d4rl(NO_NEXT, observations={"a": DONES, "b": EVERY_OBS}), {}, "'observations/b' has 10"),
    "wrong alignment": (d4rl(NO_NEXT), {"alignment": "extra_obs"}, "does not fit"),
    "needless alignment": (d4rl(), {"alignment": "next_row"}, "'next_obs': None"),
    "rlds": (d4rl(NO_NEXT, is_last=DONES), {}, "'is_last'.*alignment='final_row'"),
    "two dummies": (drq([0, 1, 5, 6], [1, 0, 2]), {}, "'discount'.*alignment='dummy_row'"),
    "env axis": (d4rl(rewards=np.zeros((7, 2))), {}, r"'rewards' has shape \(7, 2\)"),
    "other successor": (d4rl(next_observations=np.zeros((7, 2))), {}, r"next observation has \(2,\)"),
    "text": (d4rl(rewards=np.array(["up"] * 7)), {}, "'rewards' holds <U2"),
    "printed arrays": (d4rl(actions=["[1. -2e3]"] * 7), {}, "'actions' holds text such as.*'str'"),
    "text and none": (
        d4rl(task=["go"] * 6 + [None]),
        {"extras": ["task"]},
        "Not every row of 'task' is text",
    ),
    "absent column": (d4rl(), {"keys": {"obs": "pixels"}}, "'pixels' for obs.*'observations'"),
    "reversed keys": (d4rl(u=DONES), {"keys": {"u": "action"}}, "Write 'action': 'u'"),
    "reversed roles": (d4rl("actions", a=DONES), {"keys": {"a": "action"}}, "as {role: column}"),
    "misspelled role": (d4rl(), {"keys": {"timout": "timeouts"}}, "'timout' is none of 'obs'"),
    "role twice": (d4rl(), {"keys": {"obs": "rewards", "observations": "rewards"}}, "obs twice"),
    "absent extra": (d4rl(), {"extras": ["cost"]}, "'infos/cost'.*keys={'cost'"),
    "short ends": (d4rl(e=[2, 5]), {"keys": {"ends": "e"}}, r"rising to 7.*end in \[2, 5\]"),
    "flags of what": (
        d4rl(terminals=[1, 0], episode_ends=[2, 5, 7]),
        {},
        "2 rows, for 7 steps in 3 episodes",
    ),
    "nan id": (d4rl(episode=[0, 0, np.nan, 1, 1, 2, 2]), {}, "'episode' has no id in row 2"),
    "none id": (d4rl(episode=[None, *"aabbcc"]), {}, "'episode' does not hold numbers"),
    "no split": (d4rl(), {"split": "train"}, "lists no splits"),
    "no groups": (d4rl(), {"episodes": "demo_*"}, "No group matches.*'observations'"),
    "first flags": (d4rl(), {"flags": "first"}, "'all' or 'last'"),
    "unknown format": (d4rl(), {"format": "csv"}, "format must be one of .*'ogbench'"),
    "other format": (d4rl(), {"format": "robomimic"}, "not laid out as format='robomimic'.*'observations'"),
    "unknown axes": (d4rl(), {"axes": ("time", "batch")}, r"axes must be .*\('step', 'env'\)"),
    "absent axis": (d4rl(), {"axes": ("episode", "step")}, r"'actions' has the shape \(7,\)"),
    "no sources": ([], {}, "is empty"),
    "unlike sources": ([d4rl(), d4rl(actions=DONES)], {}, "Source 1.*action_space="),
    "bad source": ([d4rl(), d4rl("rewards")], {}, "source 1 of the list"),
}


@pytest.mark.parametrize(("data", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_name_the_cause_and_the_fix(data, options, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        load(data, **options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.zeros(3), {}, "got a ndarray"),
        (d4rl(), {"keys": ["obs"]}, "keys must be a dict"),
        (d4rl(), {"keys": {"obs": 0}}, "a column's name"),
        (d4rl(), {"extras": "cost"}, "list of names"),
        (d4rl(), {"split": 0}, "split must be a string"),
        (d4rl(), {"episodes": ["demo_0"]}, "episodes must be a string"),
        (d4rl(), {"keep_last": "no"}, "True or False"),
        ([(0, 0, 0, 1, False)], {}, r"dict\(zip"),
        ([iter([])], {}, "Turn it into a list"),
        (d4rl(), {"nstep": 3}, "'nstep' is an option of neither"),
    ],
)
def test_wrong_arguments(source, options, message):
    with pytest.raises(TypeError, match=message):
        load(source, **options)
