"""Offline datasets: read them into a `ReplayBuffer`, and turn one back into columns."""

from fastbuf.offline.load import load_dataset
from fastbuf.report import DatasetReport, DatasetWarning

__all__ = ["DatasetReport", "DatasetWarning", "load_dataset"]
