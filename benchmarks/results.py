"""Read pytest-benchmark's JSON as one row for each work, and judge fastbuf against its targets."""

import json
from dataclasses import dataclass, field


@dataclass
class Row:
    info: dict  # what test_works.py records about the work
    costs: dict = field(default_factory=dict)  # contender -> median seconds, or bytes a step
    roles: dict = field(default_factory=dict)  # contender -> "library", "by hand" or "other"

    @property
    def in_bytes(self):
        return self.info["bytes_per_step"] is not None

    def best(self, *roles):
        return min(
            (name for name, role in self.roles.items() if role in roles), key=self.costs.get, default=None
        )

    @property
    def best_peer(self):
        return self.best("library", "by hand")

    def gain(self, against=None):
        """How many times fastbuf's cost `against` (by default the best peer) has, if both were measured."""
        against = self.best("library") if against == "the best library" else against or self.best_peer
        if "fastbuf" not in self.costs or against not in self.costs:
            return None
        return self.costs[against] / self.costs["fastbuf"]

    def meets(self, kind, value, against):
        """Whether fastbuf meets a target, or None if the run cannot tell."""
        if kind == "limit":
            return self.costs["fastbuf"] <= value if "fastbuf" in self.costs else None
        gain = self.gain(against)
        if gain is None:
            return None
        return gain >= (value if kind == "faster" else 1 / value)


def read(paths):
    """Return the rows in the suite's order, and the machine.

    A later file replaces a work as a whole, since only contenders that took turns can be compared.
    """
    rows, machines = {}, []
    for path in paths:
        run = json.loads(path.read_text(encoding="utf-8"))
        machines.append(_machine(run["machine_info"]))
        if machines[-1] != machines[0]:
            raise SystemExit(f"{path} has another machine, scale or package versions than {paths[0]}")
        found = {}
        for benchmark in run["benchmarks"]:
            if "role" not in benchmark["extra_info"]:  # a benchmark of its own, such as the checkpoint's
                continue
            info, name = benchmark["extra_info"], benchmark["params"]["contender"]
            row = found.setdefault(benchmark["group"], Row(info))
            row.costs[name] = info["bytes_per_step"] if row.in_bytes else benchmark["stats"]["median"]
            row.roles[name] = info["role"]
        rows |= found
    return sorted(rows.values(), key=lambda row: row.info["position"]), machines[0]


def _machine(info):
    return {
        "cpu": info["cpu"].get("brand_raw", info["machine"]),
        "cores": info["cpu"]["count"],
        "gibibytes": round(info["memory"] / 2**30),
        "system": info["system"],
        "versions": {"Python": info["python_version"], **info["packages"]},
        "scale": info["scale"],
    }
