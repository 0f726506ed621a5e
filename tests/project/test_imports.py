"""Imports point one way, also those inside functions, and only the core reaches into a buffer."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fastbuf

PACKAGE = Path(fastbuf.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in PACKAGE.rglob("*.py")
}
# Each may import from its own layer and from those before it. The longest name that fits a module counts.
LAYERS = [
    ("errors", "_old_paths", "_util"),
    ("arrays", "envs", "fields", "frames", "nesting", "priority", "report", "terms"),
    ("_delivery.derived", "_delivery.moves", "_delivery.to_jax"),
    ("_delivery.to_tensordict", "batch", "ragged"),
    ("_storage",),
    ("_delivery",),
    ("_read",),
    ("backends",),
    ("_core",),
    ("_traced", "checkpoint."),
    ("base", "buffer", "choices", "goals", "hindsight", "mix", "readable", "replay"),
    ("checkpoint", "checkpoint.files", "checkpoint.info", "classic", "offline", "parallel", "samplers"),
    ("integrations", "selfcheck"),
    ("__init__", "__main__"),
]


def imported(tree):
    """The package's modules that are imported anywhere in this one, except for type checkers."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "fastbuf":
            package = node.module.removeprefix("fastbuf").removeprefix(".")
            names = (f"{package}.{alias.name}".removeprefix(".") for alias in node.names)
            yield from (name if name in TREES else package or "__init__" for name in names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imported(node)


def layer(module):
    fitting = [
        (len(name), number)
        for number, names in enumerate(LAYERS)
        for name in names
        if module == name or module.startswith(name.removesuffix(".") + ".")
    ]
    return max(fitting)[1]


GRAPH = {module: set(imported(tree)) for module, tree in TREES.items()}
EDGES = [(module, other) for module in GRAPH for other in GRAPH[module]]


def test_imports_point_down_and_form_no_circle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(TREES) > 50
    assert ("base", "checkpoint.saving") in EDGES  # which is inside a function
    assert [
        edge for edge in EDGES if layer(edge[0]) < layer(edge[1]) and edge != ("selfcheck", "__init__")
    ] == []
    for one, other in (("cpu", "cuda"), ("cuda", "cpu")):
        assert [edge for edge in EDGES if f".{one}." in edge[0] and f".{other}." in edge[1]] == []


def test_only_the_core_imports_a_backend():
    outside = [edge for edge in EDGES if edge[1].startswith("backends") and layer(edge[0]) > layer("_core")]
    assert outside == [("selfcheck", "backends.cuda.graphs")]  # which captures graphs as a user would


def test_only_the_core_and_checkpoints_touch_a_store():
    def is_store(node):
        return isinstance(node, ast.Attribute) and node.attr == "store"

    # The inbox's atomics have a function of that name.
    called = {node.func for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)}
    users = {
        module
        for module, tree in TREES.items()
        if any(is_store(n) and n not in called for n in ast.walk(tree))
    }
    assert {module.split(".")[0] for module in users - {"parallel.atomics"}} == {"_core", "checkpoint"}


def test_each_class_has_a_name_of_its_own():
    classes = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    # The drop-in classes are named as those that they replace.
    assert {name for name in classes if classes.count(name) > 1} == {"Batch", "ReplayBuffer"}


def private_names(tree):
    """Those that a module defines, and those that it takes from another object."""
    own, taken = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            (own if is_own else taken).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
    return own, taken


def test_no_module_touches_the_private_attributes_of_another():
    names = {module: private_names(tree) for module, tree in TREES.items()}
    ours = set().union(*(own for own, _ in names.values()))
    reaching = {(module, name) for module, (own, taken) in names.items() for name in (taken - own) & ours}
    assert reaching == {("_core", "_core"), ("_traced.with_torch", "_base")}  # that one is a tensor's
