"""Fill in a `DatasetReport`."""

from fastbuf.report import DatasetReport


def count_dropped(report: DatasetReport, reason: str, rows: int) -> None:
    if rows > 0:
        report.dropped_for[reason] += int(rows)


def include(report: DatasetReport, part: DatasetReport) -> None:
    report.rows += part.rows
    report.dropped_for += part.dropped_for
    note(report, part.inferred)
    report.ignored = list(dict.fromkeys(report.ignored + part.ignored))
    report.keys = part.keys | report.keys
    if part.format and part.format not in (report.format or ""):
        report.format = f"{report.format}, {part.format}" if report.format else part.format


def note(report: DatasetReport, sentences: list[str]) -> None:
    report.inferred = list(dict.fromkeys(report.inferred + sentences))
