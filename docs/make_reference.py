"""Write docs/reference.md from the docstrings. With --check, fail if that page is out of date."""

import ast
import sys
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("reference.md")
MODULES = [
    "fastbuf",
    "fastbuf.samplers",
    "fastbuf.parallel",
    "fastbuf.integrations.sb3",
    "fastbuf.integrations.ray",
    "fastbuf.classic",
]
FIRST = ["Buffer", "ReplayBuffer", "Inbox", "ShardedReplayBuffer"]
# Users get these from a method, and never call their constructors.
HANDED_OUT = ["Choices", "Episodes", "RecordWriter", "ShardWriter", "StepWriter"]
INTERNAL = ["default_bytes"]
INTRODUCTION = """# API reference

Made from the docstrings by `./tox.sh -e reference`. Signatures are shown without their type annotations.
"""


def signature(function):
    arguments = ast.parse(function.source).body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    arguments.posonlyargs = [argument for argument in arguments.posonlyargs if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def paragraphs(item):
    for section in item.docstring.parsed if item.docstring else ():
        if section.kind == "text":
            yield section.value
        else:
            raises = section.kind == "raises"
            names = [
                f"Raises `{entry.annotation}`" if raises else f"`{entry.name}`" for entry in section.value
            ]
            texts = [" ".join(entry.description.split()) for entry in section.value]
            yield "\n".join(f"- {name}: {text}" for name, text in zip(names, texts, strict=True))


def resolved(item):
    return item.final_target if item.is_alias else item


def is_method(member):
    """Not a property, also not one that programs may assign over."""
    return member.is_function and "Overridable" not in [str(each.value) for each in member.decorators]


def describe(name, item, shown):
    """`shown` maps the members that were described so far to their class, so that each appears once."""
    yield f"### {name}"
    members = {key: resolved(member) for key, member in item.all_members.items()} if item.is_class else {}
    call = item if item.is_function else None if name in HANDED_OUT else members.get("__init__")
    if call and call.lineno:  # a dataclass's is generated, and has no source
        yield f"```py\n{name}{signature(call)}\n```"
    elif call:
        defaults = [
            f"{p.name}={p.default}" if p.default else p.name for p in call.parameters if p.name != "self"
        ]
        yield f"```py\n{name}({', '.join(defaults)})\n```"
    yield from paragraphs(item)

    public = {key: member for key, member in members.items() if key[0] != "_" and member.docstring}
    public = {key: member for key, member in public.items() if key not in INTERNAL}
    shared = {}
    for key, member in sorted(public.items(), key=lambda pair: not is_method(pair[1])):
        if (owner := shown.setdefault(member.path, name)) != name:
            shared.setdefault(owner, []).append(f"`{key}`")
            continue
        first, *rest = paragraphs(member)
        yield f"**`{key}{signature(member) if is_method(member) else ''}`** {first}"
        yield from rest
    for owner, keys in shared.items():
        yield f"As in `{owner}`: {', '.join(keys)}."


def page():
    package = griffe.load(
        "fastbuf", search_paths=[PAGE.parents[1]], docstring_parser="google", allow_inspection=False
    )
    parts, shown = [INTRODUCTION.strip()], {}
    for path in MODULES:
        module = package.modules_collection[path]
        parts += [f"## {path}", *paragraphs(module)]
        for name in sorted(module.exports, key=lambda name: name not in FIRST):
            parts += describe(name, resolved(module[name]), shown)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("docs/reference.md is out of date. Run ./tox.sh -e reference")
