"""Reads an EAF export, as ELAN saves it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urljoin, urlsplit
from urllib.request import url2pathname

from pympi import Eaf

from streamer.core.errors import StreamerError
from streamer.core.events import Act
from streamer.core.text import escape_control_characters
from streamer.exports.corrections.alignment import EditedExport, Row, parse_original_events
from streamer.exports.eaf import ORIGINAL_PROPERTY, iter_intervals_ms
from streamer.utils.files import read_whole_text
from streamer.utils.formatting import format_sentence, format_timestamp


def _is_of_kind(tier: dict[str, str], kind: str) -> bool:
    return tier["TIER_ID"].startswith(f"{kind}@") or tier.get("LINGUISTIC_TYPE_REF") == kind


def _get_tier_speaker(tier: dict[str, str], known: dict[str, str]) -> str:
    """Return the speaker from the tier's id or participant, whichever was edited."""
    name = tier["TIER_ID"].removeprefix("words@")
    if name in known or name == tier["TIER_ID"]:
        name = tier.get("PARTICIPANT") or name
    return known.get(name, name.strip())


def _iter_rows(path: Path, document: Eaf, acts: list[Act]) -> Iterator[Row]:
    known = {escape_control_characters(act.speaker): act.speaker for act in acts}
    exported = defaultdict(list)
    for act, *interval in iter_intervals_ms(acts):
        exported[tuple(interval)].append(act)
    labels = {
        # Merging two annotations may join their labels.
        parent: words[0] if len(set(words := label.split())) == 1 else label.strip()
        for _, dependent, tier, _ in document.tiers.values()
        if _is_of_kind(tier, "act")
        for parent, label, *_ in dependent.values()
    }
    for aligned, _, tier, _ in document.tiers.values():
        speaker = _get_tier_speaker(tier, known)
        for name, (first, last, text, _) in aligned.items() if _is_of_kind(tier, "words") else ():
            start, end = document.timeslots.get(first), document.timeslots.get(last)
            location = (
                f"{path}, tier {tier['TIER_ID']} at {format_timestamp((start or end or 0) / 1000)},"
            )
            origin = max(
                exported[start, end],
                key=lambda act: (format_sentence(act) == text, act.speaker == speaker),
                default=None,
            )
            start, end = (None if ms is None else ms / 1000 for ms in (start, end))
            if origin:
                start, end = origin.start, origin.end
            yield Row(location, speaker, labels.get(name, ""), text, start, end, origin, True)


def _find_media_files(path: Path, document: Eaf) -> Iterator[Path]:
    for media in document.media_descriptors:
        urls = (media.get(name) for name in ("RELATIVE_MEDIA_URL", "MEDIA_URL"))
        parsed_urls = (urlsplit(urljoin(path.absolute().as_uri(), url)) for url in urls if url)
        files = (
            Path(url2pathname(p.path)) for p in parsed_urls if (p.scheme, p.netloc) == ("file", "")
        )
        if file := next(filter(Path.is_file, files), None):
            yield file


def read_eaf(path: Path) -> EditedExport:
    try:
        document = Eaf(str(path), suppress_version_warning=True)
    except OSError, MemoryError:
        raise
    except Exception as error:  # pympi raises nothing narrower.
        read_whole_text(path)  # Raises a specific error if the encoding is wrong.
        raise StreamerError(f"{path} is not an ELAN document; save it again in ELAN.") from error
    properties = dict(document.properties)
    originals = parse_original_events(
        properties.get(ORIGINAL_PROPERTY) or "", f"The header of {path}"
    )
    rows = list(
        _iter_rows(path, document, [event for event in originals if isinstance(event, Act)])
    )
    return EditedExport(
        rows, originals, "unfinished" not in properties, tuple(_find_media_files(path, document))
    )
