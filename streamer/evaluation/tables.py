"""Formats result rows as text tables, for the terminal and the HTML report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from streamer.evaluation.results import MIN_BOOTSTRAP_MEETINGS, ResultRow, get_published_rows

_RECOGNITION_METRICS = {
    "der": "DER",
    "strict": "Strict",
    "nist_su_recognition": "NIST-SU",
    "lenient": "Lenient",
    "tagging": "Tagging",
}
_SEGMENTATION_METRICS = {
    "dser": "DSER",
    "nist_su": "NIST-SU",
    "strict_segmentation": "Strict",
    "boundary": "Boundary",
}

type _Column = tuple[str, Callable[[ResultRow], str]]
"""A heading, and the function that formats a cell."""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    text_column_count: int = 2
    """The leading columns that are left-aligned."""


def _format_number(value: float | None, format_spec: str = ".1f") -> str:
    return "" if value is None else format(value, format_spec)


def _format_lag(row: ResultRow, name: str) -> str:
    if (lag := row.lag[name]) is None:
        return "not measured"
    values = (lag.median, lag.p95, lag.max)
    return " / ".join(f"{1000 * v:.1f}" if name == "compute" else f"{v:.2f}" for v in values)


def _format_interval(row: ResultRow, metric: str) -> str:
    count = row.meetings_with_words if metric == "word_errors" else row.meetings
    caveat = f" (only {count} meetings)" * (count < MIN_BOOTSTRAP_MEETINGS)
    return "{:.1f}-{:.1f}".format(*row.intervals[metric]) + caveat if count > 1 else ""


def _create_error_column(heading: str, metric: str) -> _Column:
    return heading, lambda row: _format_number(row.errors.get(metric))


_ERROR_SOURCE_COLUMNS: list[_Column] = [
    ("Word errors, %", lambda row: _format_number(row.word_error_rate)),
    (
        "95% interval",
        lambda row: "" if row.word_error_rate is None else _format_interval(row, "word_errors"),
    ),
    _create_error_column("Acts not heard, %", "unheard"),
    _create_error_column("Cut wrongly, %", "miscut"),
    _create_error_column("Labelled wrongly, %", "mislabelled"),
    ("Backchannels right", lambda row: f"{row.correct_backchannels} of {row.backchannels}"),
    ("Acts invented", lambda row: str(row.inserted_acts)),
]
_DIARIZATION_COLUMNS: list[_Column] = [
    _create_error_column("One person talking", "wrong_person"),
    ("Of words", lambda row: str(row.diarized_word_counts[0])),
    _create_error_column("With overlap", "wrong_person_with_overlap"),
    ("Of words", lambda row: str(row.diarized_word_counts[1])),
]
_LAG_COLUMNS: list[_Column] = [
    ("Total, s", lambda row: _format_lag(row, "total")),
    ("Commit, s", lambda row: _format_lag(row, "commit")),
    ("Recognition, s", lambda row: _format_lag(row, "recognition")),
    ("Decoding, s", lambda row: _format_lag(row, "decoding")),
    ("Compute, ms", lambda row: _format_lag(row, "compute")),
]
_STREAMING_COLUMNS: list[_Column] = [
    ("DER over offline", lambda row: _format_number(row.streaming_cost, "+.1f")),
    ("Drafts reworded, %", lambda row: _format_number(row.drafts_reworded)),
    ("Relabelled, %", lambda row: _format_number(row.drafts_relabeled)),
    ("Calibration error", lambda row: _format_number(row.calibration_error, ".3f")),
    ("ms a word", lambda row: _format_number(row.ms_per_word, ".2f")),
]


def _build_table(title: str, columns: Sequence[_Column], rows: Sequence[ResultRow]) -> Table:
    cells = [
        [
            f"{row.system}, {row.commit}",
            row.words,
            *(format_cell(row) for _, format_cell in columns),
        ]
        for row in rows
    ]
    return Table(title, ["System", "Words", *(heading for heading, _ in columns)], cells)


def _build_error_table(
    title: str, headings: Mapping[str, str], tags: str, rows: Sequence[ResultRow]
) -> Table:
    """The first metric gets an interval column, and the published results follow `rows`."""
    columns = [_create_error_column(heading, metric) for metric, heading in headings.items()]
    columns.insert(1, ("95% interval", lambda row: _format_interval(row, next(iter(headings)))))
    table = _build_table(title, columns, rows)
    for (system, words), errors in get_published_rows(tags).items():
        first, *others = (_format_number(errors.get(metric)) for metric in headings)
        table.rows.append([f"Paper: {system}", words, first, "", *others])
    return table


def build_summary_tables(tags: str, rows: Sequence[ResultRow]) -> Iterator[Table]:
    sizes = {row.words: (len(row.trials), row.meetings, row.acts) for row in rows}
    header, title = (
        ["Words", "Meetings or excerpts", "Meetings with acts", "Reference acts"],
        "Data",
    )
    if any(row.meetings < MIN_BOOTSTRAP_MEETINGS for row in rows):
        title += f": an interval from under {MIN_BOOTSTRAP_MEETINGS} meetings is too narrow"
    yield Table(title, header, [[words, *map(str, counts)] for words, counts in sizes.items()], 1)
    if any(row.word_error_rate is not None for row in rows):
        yield _build_table("Error breakdown", _ERROR_SOURCE_COLUMNS, rows)
    if diarized := [row for row in rows if any(row.diarized_word_counts)]:
        title = "Word diarization error (words given to the wrong person), %"
        yield _build_table(title, _DIARIZATION_COLUMNS, diarized)
    yield _build_error_table("Recognition error, %", _RECOGNITION_METRICS, tags, rows)
    yield _build_error_table("Segmentation error, %", _SEGMENTATION_METRICS, tags, rows)
    if streaming := [row for row in rows if row.commit != "offline"]:
        yield _build_table("Lag: median / 95th percentile / maximum", _LAG_COLUMNS, streaming)
        yield _build_table("Streaming", _STREAMING_COLUMNS, streaming)


def build_class_table(row: ResultRow) -> Table:
    cells = []
    for label, result in row.per_class.items():
        confusions = (pair for pair in row.confusion[label].items() if pair[0] != label)
        other_label, count = max(confusions, key=lambda pair: pair[1])
        confusion = f"{other_label} ({count})" if count else ""
        cells.append([label, confusion, str(result.count), f"{result.der:.1f}", f"{result.f1:.1f}"])
    header = ["Label", "Most often taken for", "Acts", "DER", "F1"]
    return Table(f"By class: {row.system}, {row.commit}, {row.words}", header, cells)


def build_confusion_table(row: ResultRow) -> Table:
    columns = list(next(iter(row.confusion.values())))
    header = ["Reference", *map(str, range(1, len(columns))), columns[-1]]
    cells = [
        [f"{number} {label}", *map(str, counts.values())]
        for number, (label, counts) in enumerate(row.confusion.items(), 1)
    ]
    return Table("Confusion: the predicted label of most of each act's words", header, cells, 1)
