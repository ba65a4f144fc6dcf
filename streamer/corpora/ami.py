"""Reads the AMI manual annotations (NXT XML): dialogue acts, summaries and adjacency pairs."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from streamer.core.errors import StreamerError
from streamer.core.labels import AMI
from streamer.core.types import Word
from streamer.corpora.base import Corpus, LabeledAct, LabeledMeeting, assign_splits, parse_word

DEV_PREFIXES = "ES2003 ES2011 IS1008 TS3004 TS3006 ES2002a IS1000a"
TEST_PREFIXES = "ES2004 ES2014 IS1009 TS3003 TS3007"
_SCENARIO_PREFIXES = ("ES", "IS", "TS")
NITE = "{http://nite.sourceforge.net/}"
_LABEL_BY_ID = {
    "ami_da_1": "backchannel",
    "ami_da_2": "stall",
    "ami_da_3": "fragment",
    "ami_da_4": "inform",
    "ami_da_5": "elicit_inform",
    "ami_da_6": "suggest",
    "ami_da_7": "offer",
    "ami_da_8": "elicit_offer_or_suggestion",
    "ami_da_9": "assess",
    "ami_da_11": "elicit_assessment",
    "ami_da_12": "comment_understanding",
    "ami_da_13": "elicit_comment_understanding",
    "ami_da_14": "be_positive",
    "ami_da_15": "be_negative",
    "ami_da_16": "other",
}
# Punctuation is represented by alphabetic tokens, because the normalizer strips the characters.
_TOKEN_BY_PUNCTUATION = {".": "PERIODMARK", ",": "COMMAMARK", "?": "QUESTIONMARK"}
_PUNCTUATION_BY_TOKEN = {token: text for text, token in _TOKEN_BY_PUNCTUATION.items()}


class LeakOptions(NamedTuple):
    """The values of `--ami-leak`. Each leaks act boundaries, so that the effect can be measured."""

    stretched_times: bool = False
    punctuation: bool = False
    one_sequence: bool = False


NO_LEAKS = LeakOptions()


class AdjacencyPair(NamedTuple):
    source: int
    target: int


@dataclass(frozen=True)
class SummarizedMeeting:
    """A meeting with its summaries. Acts are identified by index, which is also their `detail`."""

    meeting: LabeledMeeting
    summary_acts: frozenset[int]
    """The extractive summary."""
    actions: frozenset[int]
    decisions: frozenset[int]
    pairs: tuple[AdjacencyPair, ...]


def open_ami(directory: Path, leaks: LeakOptions = NO_LEAKS) -> Corpus:
    labeled, transcribed = (
        {path.name.split(".")[0] for path in directory.glob(pattern)}
        for pattern in ("dialogueActs/*.dialog-act.xml", "words/*.words.xml")
    )
    scenario = [name for name in labeled if name.startswith(_SCENARIO_PREFIXES)]
    unlabeled = sorted(name for name in transcribed if not name.startswith(_SCENARIO_PREFIXES))

    def read_meeting(name: str) -> LabeledMeeting:
        if name in unlabeled:
            sentences = read_sentences(directory, name).acts
            return LabeledMeeting(name, tuple(act._replace(label="") for act in sentences))
        acts = [act for _, act in _read_acts(directory, name, leaks) if act]
        acts.sort(key=lambda act: act.words[0].start)
        return LabeledMeeting(name, tuple(_serialize_acts(acts) if leaks.one_sequence else acts))

    def get_audio_stems(name: str) -> dict[str, str]:
        with parse_nxt(directory / "corpusResources/meetings.xml") as root:
            return {
                speaker.attrib["nxt_agent"]: f"{name}.Headset-{speaker.attrib['channel']}"
                for speaker in root.iterfind(f"meeting[@observation='{name}']/speaker")
            }

    splits = assign_splits(scenario, DEV_PREFIXES.split(), TEST_PREFIXES.split())
    return Corpus(AMI, splits, read_meeting, get_audio_stems, unlabeled)


def read_sentences(directory: Path, name: str) -> LabeledMeeting:
    """Read any meeting as punctuated sentences, each labeled by its final punctuation."""
    sentences = []
    for path in sorted(directory.glob(f"words/{name}.*.words.xml")):
        speaker, words = path.name.split(".")[1], list[Word]()
        for word in filter(None, _read_words(path, LeakOptions(punctuation=True)).values()):
            if word.word not in _PUNCTUATION_BY_TOKEN:
                words.append(word)
            elif words:
                punctuation, last = _PUNCTUATION_BY_TOKEN[word.word], words.pop()
                words.append(Word(last.word + punctuation, last.start, last.end))
                if punctuation != ",":
                    label = "question" if punctuation == "?" else "statement"
                    sentences.append(LabeledAct(speaker, label, tuple(words)))
                    words = []
        if words:
            sentences.append(LabeledAct(speaker, "disruption", tuple(words)))
    return LabeledMeeting(name, tuple(sorted(sentences, key=lambda act: act.words[0].start)))


def read_summarized_split(
    directory: Path, split: str, prefixes: tuple[str, ...] = ()
) -> list[SummarizedMeeting]:
    """Read the meetings of `split` that have summaries and, if given, one of `prefixes`."""
    corpus = open_ami(directory)
    names = [
        n for n in corpus.splits[split] if (directory / f"extractive/{n}.extsumm.xml").is_file()
    ]
    if not names:
        raise StreamerError(
            f"{directory} has no {split} meetings with summaries; expected the directory of AMI's "
            "manual annotations, with dialogueActs/, extractive/ and abstractive/."
        )
    if not (selected := [name for name in names if name.startswith(prefixes or "")]):
        raise StreamerError(
            f"No {split} meeting matches --meetings {' '.join(prefixes)}; choose from "
            f"{', '.join(names)}."
        )
    return [_read_summaries(directory, corpus.read_meeting(name)) for name in selected]


@contextmanager
def parse_nxt(path: Path) -> Iterator[Element]:
    """Yield the root element. Errors in the file or in the `with` block become `StreamerError`."""
    try:
        yield ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise StreamerError(
            f"{path} is not AMI NXT as distributed ({error!r}); unpack the corpus again."
        ) from error


def _read_words(path: Path, leaks: LeakOptions) -> dict[str, Word | None]:
    """Map every ID, in order, to its word or None, because acts refer to ranges of IDs."""
    with parse_nxt(path) as root:
        return {element.attrib[NITE + "id"]: _parse_element(element, leaks) for element in root}


def _parse_element(element: Element, leaks: LeakOptions) -> Word | None:
    text, start, end = element.text, element.get("starttime"), element.get("endtime")
    if element.tag != "w" or not (text and start and end):
        return None
    if element.get("punc") or text in _TOKEN_BY_PUNCTUATION:
        token = leaks.punctuation and _TOKEN_BY_PUNCTUATION.get(text)
        return parse_word(token, start, end) if token else None
    word = parse_word(text, start, end)
    return word if leaks.stretched_times else _trim_word(word)


def _trim_word(word: Word) -> Word:
    """Restore the pause after `word`, which the corpus includes in the word's duration.

    The reference has almost no gaps inside a transcriber's segment, so any gap would reveal a
    boundary, unlike in live speech.
    """
    max_duration_s = 0.25 + 0.06 * sum(character.isalpha() for character in word.word)
    return Word(word.word, word.start, min(word.end, round(word.start + max_duration_s, 3)))


def _read_acts(
    directory: Path, name: str, leaks: LeakOptions
) -> Iterator[tuple[str, LabeledAct | None]]:
    """Yield each act's ID with the act, or with None if it has no label or no words."""
    for path in sorted(directory.glob(f"dialogueActs/{name}.*.dialog-act.xml")):
        speaker = path.name.split(".")[1]
        words_by_id = _read_words(directory / f"words/{name}.{speaker}.words.xml", leaks)
        word_index = _RangeIndex(words_by_id)
        with parse_nxt(path) as root:
            for element in root:
                label = _LABEL_BY_ID.get(_parse_first_id(element.find(NITE + "pointer")), "")
                ranges = map(_parse_ids, element.iterfind(NITE + "child"))
                words = tuple(word for ids in ranges for word in word_index.get_range(ids))
                is_valid = label and any(w.word not in _PUNCTUATION_BY_TOKEN for w in words)
                act = LabeledAct(speaker, label, words) if is_valid else None
                yield element.get(NITE + "id", ""), act


class _RangeIndex[T]:
    """Resolves NXT links, which name the first and last ID of a range of elements."""

    def __init__(self, values_by_id: Mapping[str, T | None]) -> None:
        self._indices = {key: index for index, key in enumerate(values_by_id)}
        self._values = list(values_by_id.values())

    def get_range(self, ids: list[str]) -> list[T]:
        values = self._values[self._indices[ids[0]] : self._indices[ids[-1]] + 1]
        return [value for value in values if value is not None]


def _parse_ids(link: Element | None) -> list[str]:
    return [] if link is None else re.findall(r"id\(([^)]+)\)", link.attrib["href"])


def _parse_first_id(link: Element | None) -> str:
    return "" if link is None else _parse_ids(link)[0]


def _find_pointer(element: Element, role: str) -> Element | None:
    return element.find(f"{NITE}pointer[@role='{role}']")


def _serialize_acts(acts: list[LabeledAct]) -> Iterator[LabeledAct]:
    """Concatenate all speakers' acts, each followed by the pause before its speaker's next act."""
    next_starts: dict[str, float] = {}
    pauses_s = []
    for act in reversed(acts):
        pauses_s.append(next_starts.get(act.speaker, math.inf) - act.words[-1].end)
        next_starts[act.speaker] = act.words[0].start
    time_s = 0.0
    for act, pause_s in zip(acts, reversed(pauses_s), strict=True):
        shift = time_s - act.words[0].start
        words = tuple(Word(w.word, max(w.start + shift, time_s), w.end + shift) for w in act.words)
        yield LabeledAct("everyone", act.label, words)
        time_s = max(word.end for word in words) + min(max(pause_s, 0.001), 2.0)


def _read_summaries(directory: Path, meeting: LabeledMeeting) -> SummarizedMeeting:
    name = meeting.name
    indices = {(act.speaker, act.words[0]): index for index, act in enumerate(meeting.acts)}
    indices_by_id = {
        key: indices[act.speaker, act.words[0]] if act else None
        for key, act in _read_acts(directory, name, NO_LEAKS)
    }
    act_index = _RangeIndex(indices_by_id)

    def resolve_link(link: Element | None) -> list[int]:
        ids = [key for key in _parse_ids(link) if key in indices_by_id]
        return act_index.get_range(ids) if ids else []

    with parse_nxt(directory / f"extractive/{name}.extsumm.xml") as root:
        summary = frozenset(i for child in root.iter(NITE + "child") for i in resolve_link(child))
    with parse_nxt(directory / f"abstractive/{name}.abssumm.xml") as root:
        sections = {line.get(NITE + "id"): section.tag for section in root for line in section}
    with parse_nxt(directory / f"extractive/{name}.summlink.xml") as root:
        links = [
            (sections.get(_parse_first_id(_find_pointer(link, "abstractive"))), index)
            for link in root
            for index in resolve_link(_find_pointer(link, "extractive"))
        ]
    with parse_nxt(directory / f"dialogueActs/{name}.adjacency-pairs.xml") as root:
        pairs = tuple(
            AdjacencyPair(source, target)
            for pair in root
            for source in resolve_link(_find_pointer(pair, "source"))
            for target in resolve_link(_find_pointer(pair, "target"))
        )
    acts = tuple(act._replace(detail=str(index)) for index, act in enumerate(meeting.acts))
    return SummarizedMeeting(
        LabeledMeeting(name, acts),
        summary,
        frozenset(index for section, index in links if section == "actions"),
        frozenset(index for section, index in links if section == "decisions"),
        pairs,
    )
