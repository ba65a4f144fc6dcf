"""Parses a JSON transcript within size limits, and selects its values by path."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from streamer.core.errors import MAX_JSON_STRING_LENGTH, StreamerError
from streamer.utils.files import open_text

MAX_JSON_LENGTH, MAX_JSON_VALUES = 64 << 20, 3_000_000
"""Length alone is a poor bound on memory, as the three characters `{},` allocate 72 bytes."""
_MAX_SEGMENT_ITEMS = 500_000
_SEGMENT_LISTS = ("", "segments.", "transcription.", "utterances.", "sentences.", "paragraphs.")
_WHITESPACE = re.compile(r"\s*")


class JsonDocument:
    """The top-level values of a file. Raises `ValueError` or `RecursionError` for invalid JSON.

    A path is a dotted sequence of keys, in which `*` matches each item of an array:
    `segments.*.text`. The empty path selects the top-level values. Nulls are never selected.
    """

    def __init__(self, path: Path) -> None:
        with open_text(path) as file:
            text = file.read(MAX_JSON_LENGTH + 1)
        _check_limit(path, len(text), MAX_JSON_LENGTH, "over {} characters of JSON")
        _check_limit(path, sum(map(text.count, ",[{")), MAX_JSON_VALUES, "over {} JSON values")
        # msgspec rejects NaN, which WhisperX writes, and concatenated values, which Vosk writes.
        decoder = json.JSONDecoder(
            parse_constant=lambda _: None, object_hook=partial(_check_string_lengths, path)
        )
        self._roots, index = list[Any](), 0
        while (match := _WHITESPACE.match(text, index)) and match.end() < len(text):
            root, index = decoder.raw_decode(text, match.end())
            if not isinstance(root, dict | list):
                raise ValueError("a top-level value is not an object or array")
            self._roots.append(root)
        for prefix in _SEGMENT_LISTS:
            for segment in self.select(f"{prefix}*", dict):
                item_count = sum(len(v) for v in segment.values() if isinstance(v, list))
                _check_limit(path, item_count, _MAX_SEGMENT_ITEMS, "a segment of over {} items")

    def select(self, path: str, value_type: type = object) -> list[Any]:
        """Return the values at `path` that are instances of `value_type`."""
        values = self._roots
        for key in filter(None, path.split(".")):
            if key == "*":
                values = [item for value in values if isinstance(value, list) for item in value]
            else:
                values = [value.get(key) for value in values if isinstance(value, dict)]
        return [value for value in values if value is not None and isinstance(value, value_type)]

    def has(self, *paths: str) -> bool:
        return any(map(self.select, paths))

    def get_keys(self, path: str) -> list[str]:
        """Return the distinct keys with a non-null value in the objects at `path`."""
        pairs = (pair for value in self.select(path, dict) for pair in value.items())
        return list(dict.fromkeys(key for key, value in pairs if value is not None))

    def convert_values[T](self, path: str, value_type: type[T]) -> Iterator[T]:
        return (msgspec.convert(value, value_type) for value in self.select(path))


def _check_string_lengths(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    for value in fields.values():
        if isinstance(value, str):
            _check_limit(
                path, len(value), MAX_JSON_STRING_LENGTH, "a JSON value of over {} characters"
            )
    return fields


def _check_limit(path: Path, size: int, limit: int, description: str) -> None:
    if size > limit:
        raise StreamerError(f"{path} has {description.format(limit)}, the limit; split it.")
