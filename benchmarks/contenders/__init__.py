"""One adapter for each replay buffer. A library is imported only when its adapter is asked for."""

from importlib import import_module

LIBRARIES = ("SB3", "cpprb", "Tianshou", "TorchRL", "Flashbax")
BY_HAND = ("NumPy", "torch")
PEERS = (*LIBRARIES, *BY_HAND)  # ratios are to the fastest of these
CONTENDERS = ("fastbuf", *LIBRARIES, "NumPy")
ADAPTERS = {"transitions": "Adapter", "sequences": "SequenceAdapter", "hindsight": "HindsightAdapter"}


class Unavailable(Exception):
    """A contender cannot take part in a work. The report prints the reason."""


def full_buffer(name, setup, **options):
    try:
        module = import_module(f".{name.lower()}", __name__)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from error
    adapter = ADAPTERS[setup.sampling]
    buffer = getattr(module, adapter)(setup, **options)
    buffer.fill()
    return buffer
