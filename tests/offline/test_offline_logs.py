"""CSV, JSON Lines and Parquet logs of transitions, as programs and spreadsheets save them."""

import csv
import io
import json
import re

import numpy as np
import pytest
from episodes import PLAN, episodes, expected, flat, load, steps, transitions, with_next
from support import assert_same, held, listed

from fastbuf import Field
from fastbuf.offline import columns

pa = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("ignore::fastbuf.offline.DatasetWarning")

ROWS = [{name: value.tolist() for name, value in step.items()} for step in transitions(episodes(*PLAN))]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(params=[1, 1 << 20], ids=["row-by-row", "one-chunk"], autouse=True)
def _any_chunks(request, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", request.param)


def spread(row):
    vectors = {name: value for name, value in row.items() if isinstance(value, list)}
    parts = {f"{name}_{i}": part for name, value in vectors.items() for i, part in enumerate(value)}
    return parts | {name: value for name, value in row.items() if name not in vectors}


def written(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


WIDE = list(map(spread, ROWS))
CSV = written(WIDE)
HEADER, BODY = CSV.split("\n", 1)
NUMBERS = BODY.replace("True", "1").replace("False", "0")


def load_text(text, **options):
    return load(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options)


SAME = {
    "csv": CSV,
    **{name: CSV.replace(",", mark) for name, mark in {"tab": "\t", "pipe": "|", "spaced": ", "}.items()},
    "semicolon": CSV.replace(",", ";"),
    "decimal comma": CSV.replace(",", ";").replace(".", ","),
    "capitals": CSV.upper(),
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "empty rows": "\n" + CSV.replace("\n", "\n\n  \n,,,,,,,\n,,\n"),
    "title": "Run 3, with state, action and reward\nsep=,\n\n" + CSV,
    "settings as a title": '{"env": "maze", "seed": 3}\n' + CSV,
    "padded title": "Run 3,,,,,,,\n" + CSV,
    "quoted": written(WIDE, quoting=csv.QUOTE_ALL),
    "whole numbers": re.sub(r"\.0\b", "", CSV),
    "no last line break": CSV.strip(),
    "savetxt": f"# {HEADER}\n{NUMBERS}",
    "savetxt with spaces": f"# {HEADER}\n{NUMBERS}".replace(",", " "),
    "index and notes": written([{"": i, "note": 'a "b",\nc'} | row for i, row in enumerate(WIDE)]),
    "latin-1 notes": written([row | {"note": "caf\xe9"} for row in WIDE]).encode("latin-1"),
    "lists": written(ROWS),
    "tuples": written([row | {"obs": tuple(row["obs"])} for row in ROWS]),
    "tuples of one": written([row | {"actions": tuple(row["actions"])} for row in ROWS]),
    "arrays": written(transitions(episodes(*PLAN))),
    "jsonl": JSONL,
    "jsonl, spread": "".join(json.dumps(row) + "\n" for row in WIDE),
    "jsonl, title": "\ufeffRun 3\r\n" + JSONL.replace("\n", "\r\n\r\n{}\n"),
    "jsonl, bom": "\ufeff" + JSONL,
    "jsonl, capitals": re.sub(r'"\w+"', lambda name: name[0].upper(), JSONL),
    "jsonl, whole numbers": re.sub(r"\.0\b", "", JSONL),
    "jsonl, nan": JSONL.replace("}", ', "loss": NaN, "best": -Infinity, "note": "a \\" NaN"}'),
    "jsonl, a late name": JSONL.replace("true}", 'true, "info": {"score": 3}}'),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_every_way_of_saving_gives_the_same_steps(text):
    assert steps(load_text(text)) == expected(*PLAN)


UNCLEAR = {
    "word": (CSV.replace("101.5", "n/a"), "'actions_0' holds 'n/a' in row 4"),
    "empty cell": (CSV.replace("101.5", ""), "'actions_0' is empty in row 4"),
    "total": (CSV + "Total,,,55,,,,\n", "'actions_0' is empty in row 10"),
    "second header": (CSV + CSV, "holds 'actions_0' in row 10"),
    "thousands": (CSV.replace("101.5", '"1,015"'), "holds '1,015' in row 4"),
    "accounting": (re.sub(r"-([\d.]+)", r"(\1)", CSV), r"holds '\(0\.0\)' in row 0"),
    "both marks": (SAME["decimal comma"].replace("101,5", "1.015"), r"holds '1\.015' in row 4"),
    "short row": (CSV + "1,2\n", "does not fit its header, which has 8 names.*1,2"),
    "no header": (NUMBERS, "Add a line that names the columns"),
    "one name twice": (CSV.replace("truncated", "rewards"), "'rewards' names more than one column"),
    "utf-16": (CSV.encode("utf-16"), "Save it as UTF-8"),
    "shortened array": (
        SAME["arrays"].replace("[ 101. -101.]", "[ 101. ... ]"),
        r"holds '\[ 101\. \.\.\. \]'",
    ),
    "longer list": (SAME["lists"].replace("[101.5]", '"[101.5, 1]"'), "'actions'.* in row 4"),
    "id once": (
        written([row | {"episode": "" if i % 3 else i} for i, row in enumerate(WIDE)]),
        "'episode' (has no id|is empty) in row 1",
    ),
    "jsonl, no id": (JSONL.replace("}", ', "episode": 0}', 9), "'episode'.*missing.*row 9"),
    "json list": (json.dumps(ROWS), "one JSON list"),
    "jsonl, cut": (JSONL[:-9], "not JSON Lines"),
    "jsonl, null": (JSONL.replace('"rewards": 102.0', '"rewards": null'), "'rewards' has missing.*row 4"),
    "jsonl, absent": (JSONL.replace('"rewards": 102.0, ', ""), "'rewards'.*missing.*row 4"),
}


@pytest.mark.parametrize(("text", "message"), UNCLEAR.values(), ids=UNCLEAR)
def test_what_is_unclear_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        load_text(text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_digit_survives(dtype):
    values = (
        np.random.default_rng(0).standard_normal((10, 2)) * 10.0 ** np.arange(-20, 20, 4)[:, None]
    ).astype(dtype)
    rows = [row | {"obs": obs.tolist()} for row, obs in zip(ROWS, values, strict=True)]
    for text in (written(rows), written(list(map(spread, rows))), "\n".join(map(json.dumps, rows))):
        assert_same(held(load_text(text, observation_space=Field((2,), dtype)))["obs"], values)


def test_cells_with_several_axes_or_with_flags():
    grid = np.arange(6).reshape(2, 3)
    for cell, right in ((grid, grid), (grid.tolist(), grid), ((14, 10, False), [14, 10, 0])):
        text = written([row | {"obs": cell, "next_obs": cell} for row in ROWS])
        assert listed(held(load_text(text))["obs"]) == [listed(np.array(right))] * 10


def test_named_parts_of_a_vector_and_ids_as_text():
    header = "x,y,actions,next_x,next_y,rewards,terminated,truncated,episode\n"
    buffer = load_text(header + BODY.replace("\n", ",run a\n"), keys={"obs": ["x", "y"]})
    assert steps(buffer) == expected(*PLAN)


def test_old_gyms_infos_in_json_lines():
    rows = [row | {"info": {"TimeLimit.truncated": True} if row["truncated"] else {}} for row in ROWS]
    for row in rows:
        row["done"] = row.pop("terminated") | row.pop("truncated")
    assert steps(load_text("\n".join(map(json.dumps, rows)))) == expected(*PLAN)


def test_a_parquet_log_with_more_columns_than_open_files(tmp_path):
    resource, pq = pytest.importorskip("resource"), pytest.importorskip("pyarrow.parquet")
    data = flat(map(with_next, episodes(*PLAN)))
    rows = [spread(row | {name: row[name] * 150 for name in ("obs", "next_obs")}) for row in ROWS]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        buffer = load(tmp_path / "log.parquet")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert listed(held(buffer)["next_obs"]) == listed(np.tile(data["next_obs"], 150))


def test_logs_in_a_folder_count_only_without_other_data(tmp_path):
    (tmp_path / "run 2.CSV").write_text(written(WIDE[:7]))
    (tmp_path / "run 10.jsonl").write_text("\n".join(JSONL.splitlines()[7:]))
    assert steps(load(tmp_path)) == expected(*PLAN)
    (tmp_path / "episodes").mkdir()
    np.savez(tmp_path / "episodes/0.npz", **episodes((2, "T"))[0])
    assert steps(load(tmp_path)) == expected((2, "T"))


def test_a_header_without_rows_is_an_empty_buffer():
    assert len(load_text(HEADER)) == 0


def test_json_lines_with_an_episode_in_each():
    lines = [json.dumps({name: column.tolist() for name, column in one.items()}) for one in episodes(*PLAN)]
    with pytest.raises(ValueError, match=r"map\(json\.loads|shape .* in row 1"):
        load_text("\n".join(lines))
    assert steps(load(map(json.loads, lines))) == expected(*PLAN)


NOTED = written([row | {"note": f"n{i}"} for i, row in enumerate(WIDE)])
LOSSES = {
    "a header that came late": (BODY + CSV, "Line 1 .* above the header"),
    "a column that came late": (CSV + written([r | {"timeout": 0} for r in WIDE]), "Line 2 .* the header"),
    "a first object that is cut": (JSONL[5:], "Line 1 .* above the first whole object"),
    "a mark after the title": ("Run 3\n\ufeff" + JSONL, "Line 2 .* above the first whole object"),
    "an open quote": (NOTED.replace("n3", '"n3'), "quote before b'n3'"),
    "two stray quotes": (NOTED.replace("n3", '"n3').replace("n5", '5" bolt'), "quote before b'n3'"),
}


@pytest.mark.parametrize("case", LOSSES)
def test_rows_pass_for_neither_a_title_nor_a_cell(case):
    text, message = LOSSES[case]
    with pytest.raises(ValueError, match=message):
        load_text(text)


@pytest.mark.parametrize("title", ["gamma,0.99\n", "# 1,2,3\n", 'config: {"seed": 3}\n', "2024-05-01\n"])
def test_a_title_may_hold_settings(title):
    for text in (CSV, JSONL):
        assert steps(load_text(title + text)) == expected(*PLAN)


def test_a_vector_whose_first_part_has_no_number():
    text = "obs,obs.1,obs.2,action,reward,terminated,truncated\n1,2,3,0,1,1,0\n"
    with pytest.raises(ValueError, match=r"'obs' and 'obs\.1' may be parts of one vector"):
        load_text(text)
    assert listed(load_text(text, keys={"obs": ["obs", "obs.1", "obs.2"]}).column("obs")) == [[1, 2, 3]]


def test_long_ids_stay_apart():
    def with_ids(first):
        rows = (f"{row},0,1,0,{first + row // 2}\n" for row in range(4))
        return "obs,action,reward,terminated,episode\n" + "".join(rows)

    assert listed(load_text(with_ids(2**63)).column("next_obs")) == [1, 3]
    with pytest.raises(ValueError, match="too large to tell apart"):
        load_text(with_ids(10**20))


@pytest.mark.parametrize("line", ["{:>9}" * 6, "{:<9}" * 6, "{:>4} {:>3} {:>6} {:>6} {:>8} {:>4}"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_columns_may_be_aligned_with_spaces(line, end):
    rows = [
        ("note", "obs", "action", "reward", "next_obs", "done"),
        ('"a  b"', 9, 0, 1, 10, 0),
        ("c", 10, 1, -2, 11, 1),
    ]
    text = "".join(line.format(*row) + end for row in rows)
    buffer = load_text(text, extras={"note": Field((), "str")}, keys={"terminated": "done"})
    assert [listed(buffer.column(name)) for name in ("obs", "reward")] == [[9, 10], [1, -2]]
    assert buffer.column("note").strings() == ["a  b", "c"]


def test_ids_with_a_fraction_are_refused_since_two_may_be_one_number():
    def with_ids(*ids):
        rows = (f"{row},0,1,0,{ids[row // 2]}\n" for row in range(4))
        return "obs,action,reward,terminated,episode\n" + "".join(rows)

    for ids in [("1.0", "2.0"), ("r1.1", "r1.10")]:
        assert listed(load_text(with_ids(*ids)).column("next_obs")) == [1, 3]
    with pytest.raises(ValueError, match="'episode' has ids with a fraction"):
        load_text(with_ids("1.1", "1.10"))


def test_digits_that_are_declared_as_text_name_the_cause():
    text = "obs,action,reward,next_obs,terminated,code\n0,0,1,1,1,007\n"
    with pytest.raises(ValueError, match="'code' is declared as text, but every cell"):
        load_text(text, extras={"code": Field((), "str")})


def test_decimal_commas_in_a_list_do_not_separate():
    with pytest.raises(ValueError, match=r"'obs' holds '\[0,5 1,5\]'"):
        load_text("obs;action;reward;next_obs;terminated\n[0,5 1,5];1;0,5;[1,5 2,5];0\n")
