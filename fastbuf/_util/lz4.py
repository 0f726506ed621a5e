"""The codec of compressed frames: LZ4's block format. A frame that it does not shrink is kept as it is."""

import ctypes
from types import ModuleType

from fastbuf._util.extras import require

MAX_BYTES = 0x7E000000  # that LZ4 takes
MAX_RATIO = 255


def library() -> ModuleType:
    return require("lz4.block", "compress", "compress", otherwise="Or pass compress=False.")


def addresses() -> tuple[int, int]:
    """Those of the C functions that encode and decode, so that kernels need neither Python nor its lock."""
    library()
    try:
        code = ctypes.CDLL(str(require("lz4.block._block", "compress").__file__))
        encode, decode = code.LZ4_compress_default, code.LZ4_decompress_safe
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"compress calls LZ4's C functions, which this build of lz4 hides, as those for Windows do "
            f"({error}). Use Linux or WSL, or pass compress=False."
        ) from error
    return ctypes.c_void_p.from_buffer(encode).value or 0, ctypes.c_void_p.from_buffer(decode).value or 0
