"""Find the test cases that no environment runs.

    pytest --cases build/cases/NAME.json          # in each environment: what it collected, and what it ran
    python tests/cases.py build/cases              # fails if a case ran nowhere, and does not say why
    python tests/cases.py build/cases/NAME.json    # says what that environment left out

A case says why with the marker `soak`, `device_only` or `may_skip(reason)`.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parent
REASONS = {"soak": "takes long", "device_only": "needs a real GPU"}


class Record:
    """The pytest plugin behind --cases."""

    def __init__(self, path):
        self._path, self._items, self._ran, self._skipped = path, [], set(), {}

    def pytest_itemcollected(self, item):  # before any is deselected
        self._items.append(item)

    def pytest_collectreport(self, report):
        if report.skipped:
            self._skipped[report.nodeid] = report.longrepr[2]

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            self._skipped[report.nodeid] = report.longrepr[2]
        elif report.when == "call":
            self._ran.add(report.nodeid)

    def pytest_sessionfinish(self):
        reasons = {item.nodeid: stated_reason(item) for item in self._items}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(
            json.dumps({"collected": reasons, "ran": sorted(self._ran), "skipped": self._skipped})
        )


def stated_reason(item):
    for marker in item.iter_markers():
        if marker.name == "may_skip":
            return marker.kwargs["reason"]
        if marker.name in REASONS:
            return REASONS[marker.name]
    return None


def read(path):
    return json.loads(path.read_text())


def unseen_modules(collected, tests):
    """A module that is skipped at import, or ignored, has no cases to list."""
    modules = {path.relative_to(tests.parent).as_posix() for path in tests.rglob("test_*.py")}
    return modules - {case.partition("::")[0] for case in collected}


def summarize(path, tests=TESTS):
    """Print what one environment did not run, so that its pass is not taken for more than it is."""
    record = read(path)
    reasons = [
        re.sub(r"^Skipped: |: No module named .*", "", reason) for reason in record["skipped"].values()
    ]
    deselected = record["collected"].keys() - record["ran"] - record["skipped"].keys()
    print(f"{len(record['ran'])} cases ran. .ci/run runs the whole matrix. Not run here:")
    print(f"{len(unseen_modules(record['collected'], tests)):6} whole modules")
    print(f"{len(deselected):6} deselected cases")
    for reason, count in Counter(reasons).most_common():
        print(f"{count:6} skipped: {reason}")


def audit(folder, tests=TESTS):
    """Print what ran nowhere, and return how much of that has no reason."""
    records = {path.stem: read(path) for path in sorted(folder.glob("*.json"))}
    reasons = {case: reason for record in records.values() for case, reason in record["collected"].items()}
    ran = {case for record in records.values() for case in record["ran"]}
    reasons |= dict.fromkeys(unseen_modules(reasons, tests))

    idle = {case: reason for case, reason in reasons.items() if case not in ran}
    print(f"{len(ran)} cases ran in at least one of: {', '.join(records)}")
    for reason, count in Counter(filter(None, idle.values())).items():
        print(f"{count} ran in none: {reason}")
    unexplained = sorted(case for case, reason in idle.items() if not reason)
    for case in unexplained:
        print(f"RUNS NOWHERE {case}")
        for name, record in records.items():
            skipped = record["skipped"].get(case) or record["skipped"].get(case.partition("::")[0])
            print(f"    {name}: {skipped or ('deselected' if case in record['collected'] else 'ignored')}")
    return len(unexplained)


if __name__ == "__main__":
    if (given := Path(sys.argv[1])).is_file():
        summarize(given)
    elif count := audit(given):
        sys.exit(
            f"{count} cases or modules run nowhere. A CuPy case that needs torch or another optional library"
            " takes the marker with_torch. One that some machines cannot run takes may_skip(reason=...)."
        )
