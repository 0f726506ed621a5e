"""On the path of `.ci/gpu --emulate`, to hide the packages that a bare GPU machine lacks."""

import sys

MISSING = ["ale_py", "gymnasium", "minari", "psutil", "ray", "stable_baselines3", "tensordict", "torchrl"]
sys.modules.update(dict.fromkeys(MISSING))
