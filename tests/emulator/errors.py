"""What the emulator raises."""

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 101, 201
INVALID_HANDLE, ILLEGAL_STATE = 400, 401
UNSUPPORTED, INVALIDATED, MERGE, UNMATCHED, UNJOINED = range(900, 905)
ISOLATION, IMPLICIT, CAPTURED_EVENT, WRONG_THREAD = range(905, 909)

# The runtime's name for a status, the driver's, and what it means.
_STATUSES = {
    INVALID_VALUE: ("InvalidValue", "INVALID_VALUE", "invalid argument"),
    OUT_OF_MEMORY: ("MemoryAllocation", "OUT_OF_MEMORY", "out of memory"),
    INVALID_DEVICE: ("InvalidDevice", "INVALID_DEVICE", "invalid device ordinal"),
    INVALID_CONTEXT: ("DeviceUninitialized", "INVALID_CONTEXT", "invalid device context"),
    INVALID_HANDLE: ("InvalidResourceHandle", "INVALID_HANDLE", "invalid resource handle"),
    ILLEGAL_STATE: ("IllegalState", "ILLEGAL_STATE", "not possible in the present state"),
    UNSUPPORTED: ("StreamCaptureUnsupported", "STREAM_CAPTURE_UNSUPPORTED", "not permitted while capturing"),
    INVALIDATED: ("StreamCaptureInvalidated", "STREAM_CAPTURE_INVALIDATED", "the capture failed earlier"),
    MERGE: ("StreamCaptureMerge", "STREAM_CAPTURE_MERGE", "this would merge two captures"),
    UNMATCHED: ("StreamCaptureUnmatched", "STREAM_CAPTURE_UNMATCHED", "the capture began on another stream"),
    UNJOINED: ("StreamCaptureUnjoined", "STREAM_CAPTURE_UNJOINED", "the capture has unjoined work"),
    ISOLATION: ("StreamCaptureIsolation", "STREAM_CAPTURE_ISOLATION", "this depends on uncaptured work"),
    IMPLICIT: ("StreamCaptureImplicit", "STREAM_CAPTURE_IMPLICIT", "the legacy stream would join a capture"),
    CAPTURED_EVENT: ("CapturedEvent", "CAPTURED_EVENT", "the event was last recorded in a capture"),
    WRONG_THREAD: ("StreamCaptureWrongThread", "STREAM_CAPTURE_WRONG_THREAD", "another thread began it"),
}


class Fault(Exception):
    """A bug that a real device might let pass. Not a RuntimeError, which the code under test may catch."""


class CompileError(Exception):
    """g++ refused the source."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        name, _, meaning = _STATUSES.get(status, ("Unknown", "", f"status {status}"))
        super().__init__(f"cudaError{name}: {meaning}")
        self.status = status


class CUDADriverError(RuntimeError):
    def __init__(self, status):
        _, name, meaning = _STATUSES.get(status, ("", "UNKNOWN", f"status {status}"))
        super().__init__(f"CUDA_ERROR_{name}: {meaning}")
        self.status = status


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")
