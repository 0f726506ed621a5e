"""Writes RLDS episodes as TFDS does, without it. `test_offline_owners.py` uses TFDS itself."""

import io
import json
import struct

import numpy as np
import pytest

from fastbuf.offline.columns import leaves_in


def _varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _framed(data):
    def with_checksum(part):
        crc = pytest.importorskip("google_crc32c").value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return with_checksum(struct.pack("<Q", len(data))) + with_checksum(data)


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(np.ascontiguousarray(image)).save(file, kind)
    return file.getvalue()


def _feature(rows):
    """The description of a column, and its values."""
    shape = {"dimensions": list(map(str, rows.shape[1:]))}
    if rows.dtype.kind == "U":
        return {"text": {}}, _field(1, b"".join(_field(1, text.encode()) for text in rows))
    if rows.ndim == 4:
        images = b"".join(_field(1, encoded(image)) for image in rows)
        return {"image": {"shape": shape, "dtype": "uint8"}}, _field(1, images)
    described = {"tensor": {"shape": shape, "dtype": rows.dtype.name, "encoding": "none"}}
    if rows.dtype.kind == "f":
        return described, _field(2, _field(1, rows.astype("<f4").tobytes()))
    return described, _field(3, _field(1, b"".join(_varint(int(value)) for value in rows.flat)))


def _described(node, is_step):
    if not isinstance(node, dict):
        return _feature(np.asarray(node if is_step else [node]))[0]
    return {"featuresDict": {"features": {key: _described(part, is_step) for key, part in node.items()}}}


def _example(episode):
    pairs = (
        _field(1, name.encode()) + _field(2, _feature(np.asarray(values if key == "steps" else [values]))[1])
        for key, node in episode.items()
        for name, values in leaves_in(node, key)
    )
    return _field(1, b"".join(_field(1, pair) for pair in pairs))


def write_rlds(folder, splits, reward=""):
    """`splits` has a list of shards for each name, each a list of episodes. `reward` is a description."""
    pytest.importorskip("google.protobuf")
    folder.mkdir(parents=True, exist_ok=True)
    first = next(iter(splits.values()))[0][0]
    features, steps = _described({**first, "steps": {}}, False), _described(first["steps"], True)
    steps["featuresDict"]["features"]["reward"]["description"] = reward
    features["featuresDict"]["features"]["steps"] = {"sequence": {"feature": steps, "length": "-1"}}
    (folder / "features.json").write_text(json.dumps(features))
    listed = [
        {"name": name, "shardLengths": [str(len(one)) for one in shards]} for name, shards in splits.items()
    ]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "made", "splits": listed}))
    for name, shards in splits.items():
        for number, shard in enumerate(shards):
            path = folder / f"made-{name}.tfrecord-{number:05}-of-{len(shards):05}"
            path.write_bytes(b"".join(_framed(_example(episode)) for episode in shard))
    return folder
