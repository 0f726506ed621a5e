"""How the kernels that copy rows spread them over blocks and threads."""

from typing import NamedTuple

from fastbuf.backends.cuda.arguments import TILE_BLOCK, TILE_ROWS

WARP = 32
# About as many blocks as a large GPU runs at once. More would wait their turn, and then for their links.
_BLOCKS = 512


class Tiling(NamedTuple):
    tile: int  # the rows that a block works on at a time
    tiles: int
    slice_bits: int  # a few large rows each get 2 ** slice_bits blocks
    threads: int  # in a block


def tiling(rows: int, lanes: int, most: int = TILE_ROWS) -> Tiling:
    """For rows that each keep so many `lanes` busy, with at `most` so many in a tile."""
    threads = min(max(1 << (rows * lanes - 1).bit_length(), WARP), TILE_BLOCK)
    tile = min(max(threads // lanes, -(-rows // _BLOCKS), 1), most)
    slices = max(min(lanes // threads, _BLOCKS // max(rows, 1)), 1)
    return Tiling(tile, -(-rows // tile), slices.bit_length() - 1, threads)


def lane_bits(size: int) -> int:
    """The threads for a piece of this size, as a power of two: one for 16 bytes, or for 32 of a large one."""
    words = -(-size // 16)
    return (max(min(words, WARP), -(-words // 2), 1) - 1).bit_length()
