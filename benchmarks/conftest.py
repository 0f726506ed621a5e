"""Command-line options, and what the report needs to know about the run."""

import os
from contextlib import suppress
from importlib import metadata

PACKAGES = [
    "fastbuf",
    "numpy",
    "numba",
    "torch",
    "stable-baselines3",
    "cpprb",
    "tianshou",
    "torchrl",
    "flashbax",
    "jax",
]


def pytest_addoption(parser):
    group = parser.getgroup("replay buffer benchmarks")
    group.addoption("--contenders", help="run only these, separated by commas, such as fastbuf,cpprb,copy")
    group.addoption("--scale", type=float, default=1.0, help="multiply every capacity, for a smoke run")
    group.addoption("--rounds", type=int, default=20, help="timed turns for each contender of a work")
    group.addoption("--device", default="cuda", help="for test_gpu.py: cuda, cuda:1, or cpu for a smoke run")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["memory"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine_info["scale"] = config.getoption("scale")
    machine_info["packages"] = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            machine_info["packages"][package] = metadata.version(package)


def pytest_terminal_summary(terminalreporter):
    # pytest-benchmark's tables can only show times.
    for report in terminalreporter.getreports("passed"):
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {value:,.{0 if value >= 100 else 2}f} {name}")
