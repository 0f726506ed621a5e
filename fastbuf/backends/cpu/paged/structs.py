"""What the kernels know of the paged leaves."""

from fastbuf._storage.structs import Bytes, Flag, FrameRef, Int, Leaf, Span, Struct, struct
from fastbuf.backends.cpu.lowering.pointers import struct_at, viewer


@struct
class Page(Struct):
    """The start of a page. Its frames follow, and none lies across two pages."""

    next: Int  # the address of the following page in the circle
    last: Int  # the newest id, or position in the pool, that has a frame here


@struct
class Queue(Struct):
    """A circle of pages. Frames are evicted in the order of their writing, so pages come free in order."""

    page: Int  # the one being written
    used: Int  # the bytes of frames in it
    page_capacity: Int  # the bytes of frames that each page can hold
    count: Int
    missing: Int  # the pages that the last add lacked
    # While an add is measured:
    trial_used: Int
    trial_pages: Int


@struct
class PagedLeaf(Struct):
    place: Leaf  # of its references
    frames: Int
    frame: Int
    compressed: Flag
    heads: Bytes  # each env's newest next_obs, plain, one frame after the other. The heads refer to these.
    weave: Int  # see `shuffles`
    unweave: Int


@struct
class Paged(Struct):
    leaves: Span[PagedLeaf]
    others: Span[Leaf]  # `State.obs`, in which the paged leaves are empty
    rows: Queue
    pool: Queue
    encode: Int
    decode: Int
    # Scratch for an add: two stacks, a frame, and the addresses of a stack's frames.
    first: Bytes
    second: Bytes
    packed: Bytes
    planes: Span[Int]


paged_at = struct_at(Paged)
page_at = struct_at(Page)
as_refs = viewer(FrameRef)
