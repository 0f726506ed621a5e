"""What the kernels know of the paged leaves."""

from fastbuf._storage.structs import Bytes, Flag, Int, Leaf, Span, Struct, struct
from fastbuf.backends.cpu.lowering.pointers import struct_at
from fastbuf.backends.cpu.paged.queues import Queue


@struct
class PagedLeaf(Struct):
    place: Leaf  # of its references
    frames: Int
    frame: Int  # 0 if its values vary in length
    compressed: Flag
    # Each env's newest next_obs, which its head refers to: plain frames, or an `Encoded` object.
    heads: Bytes
    weave: Int  # see `shuffles`
    unweave: Int


@struct
class Paged(Struct):
    leaves: Span[PagedLeaf]
    in_obs: Int  # how many of those are the observation's, which come first
    # `State.obs` and `State.plain`, in which the paged leaves are empty.
    other_obs: Span[Leaf]
    other_plain: Span[Leaf]
    rows: Queue
    pool: Queue
    least_page: Int
    encode: Int
    decode: Int
    # Scratch for an add: two stacks, a frame, and the addresses of a stack's frames.
    first: Bytes
    second: Bytes
    packed: Bytes
    planes: Span[Int]


paged_at = struct_at(Paged)
