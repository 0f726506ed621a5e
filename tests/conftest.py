"""The backends that the contract is tested on, and how long the state machine runs."""

import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# Derandomized and without a database, so that every machine runs the same programs.
settings.register_profile(
    "quick",
    max_examples=60,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, stateful_step_count=60)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session", params=["numba"])
def backend(request):
    return request.param
