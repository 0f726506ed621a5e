"""Write docs/reference.md from the docstrings. With --check, fail if that page is out of date."""

import ast
import re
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
# Users get these from a call, and never use their constructors.
HANDED_OUT = ["Choices", "Episodes", "Graphs", "Prefetcher", "RecordWriter", "ShardWriter", "StepWriter"]
INTERNAL = ["default_bytes", "of"]
# The page that explains a module, class or call. What that page names is not described a second time here.
GUIDES = {
    "fastbuf.Buffer.prepare_capture": "gpu.md#cuda-graphs",
    "fastbuf.Buffer.sample": "sampling.md",
    "fastbuf.Buffer.sample_sequences": "sequences.md",
    "fastbuf.Buffer.save": "checkpoints.md#saving",
    "fastbuf.Episodes": "sequences.md#episodes",
    "fastbuf.Field": "buffers.md#fields",
    "fastbuf.Goals": "goals.md#observations-as-goals",
    "fastbuf.Graphs": "varying.md",
    "fastbuf.Hindsight": "goals.md#hindsight",
    "fastbuf.Mix": "sampling.md#mixing-buffers",
    "fastbuf.Prioritized": "priorities.md",
    "fastbuf.Ragged": "varying.md",
    "fastbuf.Terms": "histories.md",
    "fastbuf.ReplayBuffer.add": "buffers.md#adding-transitions",
    "fastbuf.ReplayBuffer.extend": "buffers.md#adding-transitions",
    "fastbuf.load": "checkpoints.md#loading",
    "fastbuf.load_dataset": "offline.md#options",
    "fastbuf.record": "gymnasium.md",
    "fastbuf.torch_dataset": "torch.md#dataloader-and-lightning",
    "fastbuf.samplers": "sampling.md#samplers",
    "fastbuf.parallel": "scaling.md",
    "fastbuf.integrations.sb3": "sb3.md",
    "fastbuf.integrations.ray": "ray.md",
    "fastbuf.classic": "migrating.md#from-a-hand-written-buffer",
}
# Their guides leave the options to this page, so each is described here even if the guide names it.
ALL_OPTIONS = {
    "fastbuf.Field",
    "fastbuf.Goals",
    "fastbuf.Hindsight",
    "fastbuf.Prioritized",
    "fastbuf.Terms",
    "fastbuf.load",
    "fastbuf.torch_dataset",
    "fastbuf.parallel.Inbox",
    "fastbuf.parallel.prefetch",
    "fastbuf.integrations.sb3.PrioritizedDQN",
    "fastbuf.integrations.sb3.ReplayBuffer",
    "fastbuf.integrations.ray.ShardedReplayBuffer",
}
INTRODUCTION = """# API reference

Every public name, made from the docstrings by `./tox.sh -e reference`. Where an entry links a guide, that has
the rest of its description, as does `help()`. Signatures are shown without their type annotations.
"""


def signature(function):
    arguments = ast.parse(function.source).body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    arguments.posonlyargs = [argument for argument in arguments.posonlyargs if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def code_words(guide):
    """The names that a guide has in backticks, outside its examples."""
    text = PAGE.with_name(guide.partition("#")[0]).read_text("utf-8") if guide else ""
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"\w+", " ".join(spans)))


def paragraphs(item, guide=None, said=None, all_options=False):
    """With a guide, only the summary and what the guide leaves out. `said` collects the options so far."""
    named, said = set() if all_options else code_words(guide), set() if said is None else said
    for place, section in enumerate(item.docstring.parsed if item.docstring else ()):
        if section.kind == "text":
            if not guide or place == 0:
                yield section.value.partition("\n\n")[0] if guide else section.value
            continue
        lines, repeated = [], []
        for entry in section.value:
            raises = section.kind == "raises"
            name = str(entry.annotation if raises else entry.name)
            text = " ".join(entry.description.split())
            if named.issuperset(re.findall(r"\w+", name)):
                continue
            if not raises and (name, text) in said:
                repeated.append(f"`{name}`")
            else:
                lines.append(f"- {'Raises ' * raises}`{name}`: {text}")
            said.add((name, text))
        if repeated:
            lines.append(f"- {', '.join(repeated)}: As above.")
        if lines:
            yield "\n".join(lines)


def has_options(item):
    return any(section.kind == "parameters" for section in item.docstring.parsed)


def linked(texts, guide):
    first, *rest = texts
    return [f"{first} See [the guide]({guide})." if guide else first, *rest]


def resolved(item):
    return item.final_target if item.is_alias else item


def heading(name, item, members):
    yield f"### {name}"
    call = item if item.is_function else None if name in HANDED_OUT else members.get("__init__")
    if call and call.lineno:  # a dataclass's is generated, and has no source
        yield f"```py\n{name}{signature(call)}\n```"
    elif call:
        defaults = [
            f"{p.name}={p.default}" if p.default else p.name for p in call.parameters if p.name != "self"
        ]
        yield f"```py\n{name}({', '.join(defaults)})\n```"


def calls(item):
    """Each public member of a class under its name and signature, with methods first."""
    members = {key: resolved(member) for key, member in item.all_members.items()} if item.is_class else {}
    return {
        key + (signature(member) if member.is_function else ""): member
        for key, member in sorted(members.items(), key=lambda pair: not pair[1].is_function)
        if key[0] != "_" and member.docstring and key not in INTERNAL
    }


def describe(module, name, shown, said, usual):
    """`shown` maps the members described so far to their class, and `usual` has `ReplayBuffer`'s calls."""
    item, path = resolved(module[name]), f"{module.path}.{name}"
    guide = GUIDES.get(path, GUIDES.get(module.path))
    members = {key: resolved(member) for key, member in item.all_members.items()} if item.is_class else {}
    yield from heading(name, item, members)
    yield from linked(paragraphs(item, guide, said, path in ALL_OPTIONS), GUIDES.get(path))

    named, lists = code_words(guide), {}
    options = [each.name for each in members["__init__"].parameters] if "__init__" in members else []
    for call, member in calls(item).items():
        if (owner := shown.setdefault(member.path, name)) != name:
            lists.setdefault(f"As in `{owner}`", []).append(member.name)
        elif guide and member.is_function and call in usual:
            lists.setdefault("With the arguments of `fastbuf.ReplayBuffer`'s", []).append(member.name)
        elif call in options and module.path == "fastbuf":  # elsewhere, some differ from their namesakes
            lists.setdefault("Options that can be read back", []).append(call)
        elif member.name in named and not (path in ALL_OPTIONS and has_options(member)):
            lists.setdefault("In the guide", []).append(call)
        else:
            own = GUIDES.get(f"{path}.{member.name}")
            first, *rest = linked(paragraphs(member, own or guide, said, path in ALL_OPTIONS), own)
            yield f"**`{call}`** {first}"
            yield from rest
    for label, keys in lists.items():
        yield f"{label}: {', '.join(f'`{key}`' for key in keys)}."


def page():
    package = griffe.load(
        "fastbuf", search_paths=[PAGE.parents[1]], docstring_parser="google", allow_inspection=False
    )
    parts, shown, said, usual = [INTRODUCTION.strip()], {}, set(), calls(resolved(package["ReplayBuffer"]))
    for path in MODULES:
        module = package.modules_collection[path]
        parts += [f"## {path}", *linked(paragraphs(module, GUIDES.get(path)), GUIDES.get(path))]
        for name in sorted(module.exports, key=lambda name: name not in FIRST):
            parts += describe(module, name, shown, said, usual)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        PAGE.write_text(page(), "utf-8")
    elif PAGE.read_text("utf-8") != page():
        sys.exit("docs/reference.md is out of date. Run ./tox.sh -e reference")
