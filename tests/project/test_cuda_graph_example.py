"""The example with a captured update learns on the CPU and on a GPU, and runs on the emulator."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "dqn_cuda_graph.py"


@pytest.fixture
def example(torch):
    threads = torch.get_num_threads()
    yield runpy.run_path(str(EXAMPLE))
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "arguments",
    [
        "--device cpu --envs 256 --steps 120",
        pytest.param("--device cuda", marks=[pytest.mark.device_only, pytest.mark.cuda, pytest.mark.capture]),
    ],
)
def test_the_puck_is_pushed_to_the_middle(example, capsys, arguments):
    example["main"](arguments.split())
    # Random play gets about 9. The bar leaves room for other machines' rounding, which changes the run.
    assert float(re.search(r"evaluation return: ([\d.]+)", capsys.readouterr().out)[1]) > 30
