"""Collect all that a source leaves open, so that one error shows the arguments for each reading."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from fastbuf.offline.columns import Tree, contents

Answer: TypeAlias = tuple[Mapping[str, Any], str]  # arguments of `load_dataset`, and when they are right


class Code(str):
    """Stands in an answer without quotes."""

    def __repr__(self) -> str:
        return str(self)


NAME = Code("NAME")


class Questions(list[tuple[str, tuple[Answer, ...]]]):
    """Whoever asks goes on with any one reading, to find what else is unclear."""

    def ask(self, problem: str, *answers: Answer) -> None:
        self.append((problem, answers))

    def message(self, source: str, tree: Tree) -> str:
        lines = [f"{source} can be read in more than one way. {contents(tree)}"]
        example: dict[str, Any] = {}
        for problem, answers in self:
            lines += [f"{problem} Pass", *(f"    {_call(given)} {when}" for given, when in answers)]
            for name, value in answers[0][0].items():
                example[name] = example.get(name, {}) | value if name == "keys" else value
        if len(self) > 1:
            lines.append(f"Join one line of each, as in: {_call(example)}")
        return "\n".join(lines)


def _call(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def key(role: str, name: object, when: str) -> Answer:
    return {"keys": {role: name}}, when


@contextmanager
def asking(source: str, tree: Tree) -> Iterator[Questions]:
    """Raises what was asked. A later error gives way to that, since a provisional reading may cause it."""
    questions = Questions()
    try:
        yield questions
    except ValueError:
        if not questions:
            raise
    if questions:
        raise ValueError(questions.message(source, tree))
