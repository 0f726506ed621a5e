"""The byte queue that holds frames and values of varying length: a circle of pages.

Values are evicted in the order of their writing, so pages come free in order. A value that does not fit the
rest of a page goes on in the next, so no byte is wasted, and pages may have any size.
"""

from fastbuf._storage.structs import Bytes, FrameRef, Int, Struct, struct
from fastbuf.backends.cpu.intake import array_bytes
from fastbuf.backends.cpu.lowering.intrinsics import address_of, as_ints, bytes_at, copy, ints_at, part
from fastbuf.backends.cpu.lowering.jit import Object, kernel
from fastbuf.backends.cpu.lowering.pointers import struct_at, viewer
from fastbuf.backends.cpu.objects import BYTES_DATA, HEADER


@struct
class Page(Struct):
    """It lies right after its bytes, where a value that fills them finds it."""

    next: Int  # the address of the following one in the circle
    last: Int  # the newest id, or position in the pool, that has bytes here
    capacity: Int


@struct
class Queue(Struct):
    page: Int  # the one being written
    used: Int  # the bytes of values in it
    capacity: Int  # of all pages
    wanted: Int  # the bytes that an add has counted
    missing: Int  # how many of those are not free


page_at = struct_at(Page)
queue_at = struct_at(Queue)
as_refs = viewer(FrameRef)


@kernel
def encoded(item: Bytes) -> Bytes:
    """The bytes of one item of an array of `Encoded` objects."""
    address = as_ints(item)[0]
    return bytes_at(address + BYTES_DATA, ints_at(address + HEADER, 1)[0])


@kernel
def note_missing(queue: Queue, oldest: int) -> None:
    """Compare the bytes that are wanted with those that will be free."""
    page = page_at(queue.page)
    missing = queue.wanted - (page.capacity - queue.used)
    while missing > 0 and page.next != queue.page and page_at(page.next).last < oldest:
        page = page_at(page.next)
        missing -= page.capacity
    queue.missing = max(missing, 0)


@kernel
def append(queue: Queue, value: Bytes, owner: int, ref: FrameRef) -> None:
    """Needs room. An empty value gets the reference that padding has."""
    ref.address = ref.size = ref.first = 0
    if len(value) == 0:
        return
    if queue.used == page_at(queue.page).capacity:
        queue.page, queue.used = page_at(queue.page).next, 0
    page = page_at(queue.page)
    left = page.capacity - queue.used
    ref.address, ref.size, ref.first = queue.page - left, len(value), left if left < len(value) else 0
    page.last, queue.used = owner, queue.used + len(value)
    while queue.used > page.capacity:
        queue.page, queue.used = page.next, queue.used - page.capacity
        page = page_at(queue.page)
        page.last = owner
    transfer(ref, value, True)


@kernel
def transfer(ref: FrameRef, flat: Bytes, to_pages: bool) -> None:
    """Copy a value to its pages, or from them."""
    address, size, done = ref.address, ref.first if ref.first else ref.size, 0
    while done < ref.size:
        piece, own = bytes_at(address, size), part(flat, done, size)
        copy(piece if to_pages else own, own if to_pages else piece)
        done += size
        if done < ref.size:
            end = page_at(address + size).next
            address, size = end - page_at(end).capacity, min(page_at(end).capacity, ref.size - done)


def append_all(queue: int, refs_array: Object, owners: Object) -> bool:
    """Needs room. Copy values in, and make their references lead there."""
    refs = as_refs(array_bytes(refs_array, 1))
    for i in range(len(refs)):
        value = bytes_at(refs[i].address, refs[i].size)
        append(queue_at(queue), value, as_ints(array_bytes(owners, 8))[i], refs[i])
    return True


def join(refs_array: Object, spare: Object) -> int:
    """Return the bytes of the values that lie in several pages. Given so many, put the values there."""
    refs, total = as_refs(array_bytes(refs_array, 1)), 0
    for i in range(len(refs)):
        ref = refs[i]
        if ref.first:
            if spare:
                whole = part(array_bytes(spare, 1), total, ref.size)
                transfer(ref, whole, False)
                ref.address, ref.first = address_of(whole), 0
            total += ref.size
    return total


def refer(column: Object, refs_array: Object) -> bool:
    """Fill in references to an array of `Encoded` objects."""
    items, refs = array_bytes(column, 8), as_refs(array_bytes(refs_array, 1))
    for i in range(len(refs)):
        value = encoded(part(items, 8 * i, 8))
        refs[i].address, refs[i].size, refs[i].first = address_of(value), len(value), 0
    return True
