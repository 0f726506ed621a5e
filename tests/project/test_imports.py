"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fastbuf

PACKAGE = Path(fastbuf.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# Each may import from those before it, and from the modules that are not listed.
LAYERS = [
    ("backends",),
    ("base", "buffer", "replay", "hindsight", "mix", "_core"),
    ("checkpoint", "offline", "classic", "parallel", "selfcheck"),
    ("integrations", "__main__"),
]


def imported(module):
    """The package's modules that are imported at the top of this one."""
    for node in ast.parse(FILES[module].read_text("utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def layer(module):
    return next((number for number, names in enumerate(LAYERS) if module.split(".")[1] in names), -1)


def test_imports_point_down_and_form_no_circle():
    graph = {module: set(imported(module)) for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES) > 50
    edges = [
        (module, other) for module in graph for other in graph[module] if "fastbuf" not in (module, other)
    ]
    assert [edge for edge in edges if layer(edge[0]) < layer(edge[1])] == []
    for one, other in (("cpu", "cuda"), ("cuda", "cpu")):
        assert [edge for edge in edges if f".{one}." in edge[0] and f".{other}." in edge[1]] == []
