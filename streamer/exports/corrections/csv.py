"""Reads an edited CSV export, and reverts the automatic conversions of spreadsheets."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import islice, product
from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Event
from streamer.core.text import escape_control_characters, normalize_word
from streamer.core.types import MAX_SECONDS
from streamer.exports.corrections.alignment import EditedExport, Row, parse_original_events
from streamer.utils.files import read_whole_text
from streamer.utils.formatting import FORMULA_PREFIXES, format_sentence, join_spelled_letters

_NUMBER = re.compile(r"(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_MARK = re.compile(r"[.,](?=\d{3}\b)")
_QUANTITY = re.compile(r"([$£€]?)([\d.,eE+-]+) ?(%?)")
_TIME = re.compile(r"(\d{1,4})(?::([0-5]?\d)(?::([0-5]?\d))?)?(?: ?([ap])m?)?", re.IGNORECASE)
_DATE_SEPARATOR = re.compile(r"[-/., ]+")
_LEADING_ZERO = re.compile(r"(?<!\d)0(?=\d)")
_MAX_CONVERTED_LENGTH = 40
_EARLIEST_IMPLIED_YEAR = 2020
"""A date without a year gets the year in which the file was opened."""


def parse_number(text: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def parse_regional_numbers(text: str) -> set[float]:
    """Return the values that `text` has with either a point or a comma as the decimal mark."""
    values = (parse_number(text), parse_number(_THOUSANDS_MARK.sub("", text)))
    return {value for value in values if value is not None}


def is_automatic_conversion(cell: str, original: str) -> bool:
    """Return whether a spreadsheet may save `original` as `cell` without any edit."""
    if len(original) > _MAX_CONVERTED_LENGTH or not any(map(str.isdecimal, cell)):
        return cell in ("TRUE", "FALSE") and cell == original.upper()
    if cell in _format_numbers(original):
        return True
    text = original.removesuffix(".")
    formatted = (*_format_dates(text), *_format_times(text))
    return _LEADING_ZERO.sub("", cell) in {_LEADING_ZERO.sub("", each) for each in formatted}


def _format_numbers(text: str) -> Iterator[str]:
    if not (match := _QUANTITY.fullmatch(text)):
        return
    currency, digits, percent = match.groups()
    for value in parse_regional_numbers(digits) | parse_regional_numbers(digits.removesuffix(".")):
        forms = [f"{value:.15g}".upper()]
        if currency or percent:
            forms += [f"{value:.2f}"]
        if currency or _THOUSANDS_MARK.search(digits):
            forms += [f"{value:,.2f}"] * bool(currency or value % 1) + [f"{value:,.15g}"]
        if "e" in digits.lower():
            forms += [f"{value:.2E}"]
        if value >= 1e11:
            forms += [re.sub(r"\.?0*E", "E", f"{value:.{places}E}") for places in (5, 14)]
        for form in forms:
            # A spreadsheet reads and writes the same decimal mark.
            swapped = form.translate(str.maketrans(".,", ",."))
            for written in (form, swapped):
                if set(written) & set(".,") <= set(digits) or form != forms[0]:
                    yield f"{currency}{written}{percent}"


def _parse_dates(fields: list[str], order: str) -> Iterator[tuple[date, str]]:
    """Yield each possible date with its format. `order` is the region's: `%m %d` or `%d %m`."""
    text = " ".join(fields)
    day_formats = [order, "%b %d", "%B %d", "%d %b", "%d %B"]
    full_formats = [f"{day} {year}" for day, year in product(day_formats, ("%Y", "%y"))]
    month_formats = ["%b %Y", "%B %Y", "%b %y", "%B %y", "%m %Y", "%Y %m"]
    years = range(_EARLIEST_IMPLIED_YEAR, datetime.now(UTC).year + 1)
    attempts = [
        *((f"{text} {year}", f"{day} %Y", "%d-%b") for day, year in product(day_formats, years)),
        *((text, pattern, "%d-%b-%y") for pattern in [*full_formats, "%Y %m %d"]),
        *((text, pattern, "%b-%y") for pattern in month_formats),
    ]
    for candidate, pattern, output_format in attempts:
        with suppress(ValueError):
            yield date.strptime(candidate, pattern), output_format


def _format_dates(text: str) -> Iterator[str]:
    if len(fields := _DATE_SEPARATOR.split(text)) not in (2, 3):
        return
    if " " in text and all(map(str.isdecimal, fields)):
        return
    for order in ("%m %d", "%d %m"):
        for day, output_format in _parse_dates(fields, order):
            yield from (day.strftime(output_format), day.isoformat())
            for year, separator in product(("%Y", "%y"), "/-."):
                yield day.strftime(f"{order} {year}".replace(" ", separator))


def _format_times(text: str) -> Iterator[str]:
    if not (match := _TIME.fullmatch(text)) or not (match[2] or match[4]):
        return
    hours, minutes, seconds = (int(field or 0) for field in match.groups()[:3])
    if match[4]:
        hours = hours % 12 + 12 * (match[4].lower() == "p")
    yield f"{hours}:{minutes:02}:{seconds:02}"
    if not (match[3] or match[4]):
        yield f"{hours}:{minutes:02}"
    if hours < 24:
        clock = f"{(hours - 1) % 12 + 1}:{minutes:02}"
        meridiem = "AM" if hours < 12 else "PM"
        yield f"{clock}:{seconds:02} {meridiem}"
        if match[4] and not match[3]:
            yield f"{clock} {meridiem}"


_REQUIRED_COLUMNS = ("start", "end", "speaker", "label", "text")
_PARSED_COLUMNS = (*_REQUIRED_COLUMNS, "sentence", "original")
_ROWS_ABOVE_HEADER = 20


def _read_records(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (location, cells) per row. The regional separator is detected from the header."""
    text = read_whole_text(path)
    for separator in ",;\t":
        rows = enumerate(csv.reader(io.StringIO(text), delimiter=separator), 1)
        for _, cells in islice(rows, _ROWS_ABOVE_HEADER):
            header = [cell.strip().lower() for cell in cells]
            if not set(_REQUIRED_COLUMNS) <= set(header):
                continue
            if duplicates := [name for name in _PARSED_COLUMNS if header.count(name) > 1]:
                raise StreamerError(f"{path} has two `{duplicates[0]}` columns; rename one.")
            for number, cells in rows:
                location = f"{path}, row {number},"
                if "".join(cells[len(header) :]).strip():
                    raise StreamerError(
                        f"{location} has more cells than the header; check its quotes."
                    )
                values = dict(zip(header, map(_strip_formula_guard, cells), strict=False))
                yield location, dict.fromkeys(_PARSED_COLUMNS, "") | values
            return
    raise StreamerError(
        f"{path} has no header with {', '.join(_REQUIRED_COLUMNS)}; "
        "use the columns of `export --to csv`."
    )


def _strip_formula_guard(cell: str) -> str:
    cell = cell.strip()
    is_guarded = cell.startswith("'") and cell[1:].lstrip().startswith(FORMULA_PREFIXES)
    return cell[1:].strip() if is_guarded else cell


def _parse_seconds(cell: str, exported: float | None, location: str) -> float | None:
    if not cell:
        return None
    # Where the decimal mark is a comma, a spreadsheet takes 12.345 for 12345.
    if (
        exported
        and cell.isdecimal()
        and parse_number(cell) in parse_regional_numbers(str(exported))
    ):
        return exported
    if (seconds := parse_number(cell)) is None or seconds > MAX_SECONDS:
        raise StreamerError(f"{location} has the time {cell[:30]!r}; give seconds, as in 75.4.")
    return seconds


def _is_unchanged(cell: str, exported: str) -> bool:
    """Ignore spreadsheet conversions such as "007" to 7, "true" to TRUE and "may 5" to a date."""
    exported = _strip_formula_guard(escape_control_characters(exported))
    return cell == exported or is_automatic_conversion(cell, exported)


def _collect_tokens(text: str) -> set[str]:
    return set(map(normalize_word, escape_control_characters(text).split())) - {""}


def _check_deletions_apply(location: str, text: str, ignored: str, origin: Act) -> None:
    """Reject an ignored `sentence` edit that deletes a word, which may be confidential."""
    if remaining := (_collect_tokens(text) & _collect_tokens(origin.text)) - _collect_tokens(
        ignored
    ):
        raise StreamerError(
            f"{location} has lost {min(remaining)!r} from `sentence` but not from `text`, "
            "and both were edited; delete it from `text` too, or empty `sentence`."
        )


def _parse_row(location: str, cells: dict[str, str], origin: Act | None) -> Row:
    speaker, text, is_sentence = cells["speaker"], cells["text"], False
    if origin and _is_unchanged(speaker, origin.speaker):
        speaker = origin.speaker
    if origin and _is_unchanged(text, join_spelled_letters(origin.text)):
        text = origin.text
        is_sentence = not _is_unchanged(cells["sentence"], format_sentence(origin))
    elif (
        origin
        and cells["sentence"]
        and not _is_unchanged(cells["sentence"], format_sentence(origin))
    ):
        _check_deletions_apply(location, text, cells["sentence"], origin)
    if cells["sentence"] and (is_sentence or not (text or origin)):
        text, is_sentence = cells["sentence"], True
    start = _parse_seconds(cells["start"], origin.start if origin else None, location)
    end = _parse_seconds(cells["end"], origin.end if origin else None, location)
    return Row(location, speaker, cells["label"], text, start, end, origin, is_sentence)


def read_csv(path: Path) -> EditedExport:
    rows, is_finished = [], True
    originals: list[Event] = []
    try:
        for location, cells in _read_records(path):
            originals += (events := parse_original_events(cells["original"], location))
            is_finished &= not cells.get("unfinished")
            if any(cells[name] for name in ("speaker", "label", "text")):
                origin = next((event for event in events if isinstance(event, Act)), None)
                rows.append(_parse_row(location, cells, origin))
    except csv.Error as error:
        raise StreamerError(f"{path} is not CSV ({error}); save it again as CSV.") from error
    return EditedExport(rows, originals, is_finished)
