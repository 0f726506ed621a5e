"""Many actor processes and one learner, on one machine."""

from fastbuf.parallel.inbox import Inbox
from fastbuf.parallel.prefetching import Prefetcher, prefetch
from fastbuf.parallel.ring import InboxClosedError
from fastbuf.parallel.writers import RecordWriter, StepWriter

__all__ = ["Inbox", "InboxClosedError", "Prefetcher", "RecordWriter", "StepWriter", "prefetch"]
