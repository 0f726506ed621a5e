"""Writes a LeRobot dataset, without LeRobot."""

import json

import numpy as np
import pytest
from offline.episodes import PLAN, episodes, flat, without_final


def lerobot(folder, version, plan=PLAN):
    """Frame t of episode e is evenly grey, at 20 * (3 * e + t)."""
    pa, pq, av = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet", "av"))
    key, parts = "observation.images.top", []
    for number, one in enumerate(map(without_final, episodes(*plan))):
        frames = np.arange(len(one["obs"]))
        parts.append(
            {"observation.state": one["obs"], "action": one["actions"], "timestamp": np.float32(frames / 10)}
            | {"frame_index": frames, "episode_index": 0 * frames + number}
        )
    files = [[0], [1], [2], [3]] if version == 2 else [[0, 1, 2], [3]]
    video_path = {
        2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }[version]
    meta = []

    def made(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return str(folder / name)

    for i, numbers in enumerate(files):
        data = flat(parts[number] for number in numbers)
        pq.write_table(
            pa.table({n: list(c) for n, c in data.items()}), made(f"data/chunk-000/file-{i}.parquet")
        )
        place = {"episode_chunk": i // 2, "episode_index": i, "chunk_index": 0, "file_index": i}
        with av.open(made(video_path.format(video_key=key, **place)), "w") as video:
            stream = video.add_stream("mpeg4", 10, width=32, height=16, bit_rate=10**6)
            for grey in 20 * (3 * data["episode_index"] + data["frame_index"]):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), grey, np.uint8))))
            video.mux(stream.encode())
        for number in numbers:
            at = {
                "chunk_index": 0,
                "file_index": i,
                "from_timestamp": np.argmax(data["episode_index"] == number) / 10,
            }
            meta.append(
                {"episode_index": number} | {f"videos/{key}/{name}": value for name, value in at.items()}
            )
    pq.write_table(pa.Table.from_pylist(meta), made("meta/episodes/chunk-000/file-000.parquet"))
    info = {"codebase_version": f"v{version}.0", "fps": 10, "chunks_size": 2, "video_path": video_path}
    info |= {
        "total_frames": 10,
        "splits": {"train": "0:1", "test": "1:4"},
        "features": {key: {"dtype": "video"}},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder
