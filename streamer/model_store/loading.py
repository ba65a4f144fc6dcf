"""Loads scorer models (JSON settings and an .npz file) and the annotator's network (.npz)."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Event
from streamer.decoder.annotator import Annotator, AnnotatorNetwork
from streamer.decoder.scorers.model import MODEL_FORMAT, Model, Settings, build_model
from streamer.utils.resources import cache_model

_BUNDLED_DIRECTORY = Path(str(resources.files("streamer_models")))
_LOAD_ERRORS = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)


def get_bundled_model_path(tags: str, scorer: str) -> Path:
    path = _BUNDLED_DIRECTORY / scorer / f"{tags}.json"
    if not path.is_file():
        raise StreamerError(
            f"No {scorer} model ships for the tags {tags!r}; name one with --model."
        )
    return path


class _Header(Struct):
    format: int


@cache_model
def load_model(path: Path) -> Model:
    try:
        text = path.read_bytes()
        if (model_format := msgspec.json.decode(text, type=_Header).format) > MODEL_FORMAT:
            raise StreamerError(
                f"{path} is in model format {model_format}; upgrade Streamer to open it."
            )
        settings = msgspec.json.decode(text, type=Settings)
        with np.load(path.with_name(settings.arrays), allow_pickle=False) as arrays:
            return build_model(settings, arrays)
    except _LOAD_ERRORS as error:
        raise StreamerError(
            f"Could not open the model {path} ({error}); name a .json file that "
            "`streamer train` wrote, with its .npz file beside it."
        ) from error


ANNOTATOR_NETWORK_PATH = Path("minutes/network.npz")
"""The annotator network's path, relative to a model directory."""


@cache_model
def load_annotator_network(path: Path) -> AnnotatorNetwork:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return AnnotatorNetwork(arrays)
    except _LOAD_ERRORS as error:
        raise StreamerError(
            f"Could not open the model {path} ({error}); name the .npz file that "
            "`streamer train minutes` wrote."
        ) from error


def load_bundled_annotator_network() -> AnnotatorNetwork:
    return load_annotator_network(_BUNDLED_DIRECTORY / ANNOTATOR_NETWORK_PATH)


def create_annotator() -> Annotator:
    return Annotator(load_bundled_annotator_network())


def annotate_events(events: Iterable[Event]) -> Iterator[Event]:
    """Yield a meeting's events, adding `importance` and `replies_to` to acts that lack them."""
    annotator = create_annotator()
    for event in events:
        if isinstance(event, Act) and event.importance is None:
            event = annotator.annotate(event)
        yield event
