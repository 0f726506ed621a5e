"""The steps of every read, in their order: choose, place, gather, finish."""

from typing import Any, NamedTuple

from fastbuf._read.protocol import Judge, Read, Request


def run(read: Read, request: Request) -> Any:
    """The batch that a request asks for."""
    if request.shape is None or request.ids is not None:
        read.accept()
    elif request.pick:
        read.pick(request.pick)
    else:
        read.draw()
    if read.draws:
        if request.step:
            request.step.before_gather(read)
        read.place()
        read.gather()
        if request.step:
            request.step.after_gather(read)
    return read.finish()


class GoalRule(NamedTuple):
    """The step of `Goals`."""

    current: float  # a random fraction below this gives the row's own obs
    future: float  # otherwise, one below this gives a later one
    discount: float  # negative for uniform offsets

    def before_gather(self, read: Read) -> None:
        read.add_goals(self.current, self.future, self.discount)

    def after_gather(self, read: Read) -> None:
        pass


class Relabeling(NamedTuple):
    """The step of `Hindsight`. The caller's functions run first, so if they raise nothing has changed."""

    achieved: int  # which leaves of obs are the two goals
    desired: int
    ratio: float
    final: bool
    judge: Judge

    def before_gather(self, read: Read) -> None:
        read.judge_goals(self.achieved, self.ratio, self.final, self.judge)

    def after_gather(self, read: Read) -> None:
        read.relabel(self.achieved, self.desired)
