"""TFRecord files of `tf.train.Example` messages, read with protobuf and without TensorFlow."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from fastbuf._util.extras import require
from fastbuf.offline.containers import reading

# The wire format of an Example. A map is a repeated pair there.
_MESSAGES = {
    "Example": [("features", "OPTIONAL", "Features")],
    "Features": [("pairs", "REPEATED", "Pair")],
    "Pair": [("name", "OPTIONAL", "STRING"), ("feature", "OPTIONAL", "Feature")],
    "Feature": [
        ("bytes", "OPTIONAL", "Bytes"),
        ("floats", "OPTIONAL", "Floats"),
        ("ints", "OPTIONAL", "Ints"),
    ],
    "Bytes": [("value", "REPEATED", "BYTES")],
    "Floats": [("value", "REPEATED", "FLOAT")],
    "Ints": [("value", "REPEATED", "INT64")],
}
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def _need(module: str) -> Any:
    return require(module, "A TFRecord file", "rlds")


@cache
def _example_class() -> Any:
    file = _need("google.protobuf.descriptor_pb2").FileDescriptorProto(name="example.proto")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, (name, label, kind) in enumerate(fields, 1):
            of_type = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind}"}
            described.field.add(name=name, number=number, label=f"LABEL_{label}", **of_type)
    # A pool of its own, so as not to meet TensorFlow's.
    pool = _need("google.protobuf.descriptor_pool").DescriptorPool()
    pool.Add(file)
    return _need("google.protobuf.message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))


def examples(path: Path) -> Iterator[Mapping[str, Sequence[Any]]]:
    """For each record, the values under each name: bytes, floats or integers."""
    example, crc32c = _example_class(), _need("google_crc32c").value
    errors = (OSError, ValueError, struct.error, _need("google.protobuf.message").DecodeError)

    def checked(data: bytes, stored: int) -> bytes:
        crc = crc32c(data)
        if stored != (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF:
            raise ValueError("a checksum is wrong")
        return data

    with reading(str(path), errors), path.open("rb") as file:
        while header := file.read(_HEADER.size):
            length, stored = _HEADER.unpack(header)
            checked(header[:8], stored)
            if length > path.stat().st_size:
                raise ValueError("a record is longer than the file")
            parsed = example.FromString(checked(file.read(length), *_FOOTER.unpack(file.read(_FOOTER.size))))
            yield {
                pair.name: next((kind.value for _, kind in pair.feature.ListFields()), ())
                for pair in parsed.features.pairs
            }
