"""The columns that a read works out. In a batch that has any, they all follow the stored columns."""

from typing import NamedTuple

from fastbuf.fields import Field

# COPIED has the id whose values each position gets. From FIRST_GOAL on, each leaf of a goal has a column.
COPIED, VALID, IS_FIRST, LENGTHS, PART, RELABELED, GOAL_IDS, GOAL_STEPS = range(8)
ENV_ID, TIMESTEP, RETURN_TO_GO, FIRST_GOAL = range(8, 12)

_FLAG, _INT = Field((), "bool"), Field((), "int64")


class Derived(NamedTuple):
    column: int
    field: Field
    needs_steps: bool = False  # whether only a `ReplayBuffer` has it, and no `Buffer` with envs


# The derived fields that `fields=` may name. `derive` in cpu/finishing.py and `put_derived` in
# cuda/returns.cu fill them in.
DERIVED = {
    "env_id": Derived(ENV_ID, _INT),
    "timestep": Derived(TIMESTEP, _INT),
    "return_to_go": Derived(RETURN_TO_GO, Field(), needs_steps=True),
}
# With those that sequences, mixes and goals add unasked.
ALL_DERIVED = {
    "_copied": Derived(COPIED, _INT),
    "valid": Derived(VALID, _FLAG),
    "is_first": Derived(IS_FIRST, _FLAG),
    "lengths": Derived(LENGTHS, _INT),
    "source": Derived(PART, _INT),
    "relabeled": Derived(RELABELED, _FLAG),
    "goal_ids": Derived(GOAL_IDS, _INT),
    "goal_steps": Derived(GOAL_STEPS, _INT),
    **DERIVED,
}
