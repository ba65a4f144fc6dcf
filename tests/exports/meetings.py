"""A short meeting, for tests that edit or browse it."""

from msgspec.structs import replace

from streamer.core.events import Act, End, Start, encode_json
from streamer.core.labels import MRDA
from streamer.core.types import Word


def create_act(seq, speaker, label, text, start, **fields):
    words = tuple(
        Word(word, round(start + 0.35 * n, 3), round(start + 0.35 * n + 0.3, 3))
        for n, word in enumerate(text.split())
    )
    times = {"start": start, "end": words[-1].end, "committed_at": words[-1].end + 1}
    content = {"speaker": speaker, "label": label, "text": text, "words": words}
    return Act(meeting="standup", seq=seq, confidence=0.5, **content, **times, **fields)


ACTS = [
    create_act(
        1, "ana", "question", "did i miss anything", 0.125, recogniser="vosk", importance=0.25
    ),
    create_act(
        2, "Zoë", "statement", "the T_V_ doesn't work we could ship on friday", 2, replies_to=1
    ),
    create_act(3, "ana", "backchannel", "yeah", 3),
    create_act(4, "ana", "disruption", "but th-", 6),
    create_act(5, "ana", "question", "who tells the café staff", 7.5),
    create_act(6, "Zoë", "statement", "007", 10, replies_to=5),
    create_act(7, "Zoë", "statement", "=1+1", 12.345),
]


def write_log(path, acts=ACTS, others=()):
    start = Start(
        meeting="standup", started="2026-03-02T09:00:00Z", speakers=("ana",), labels=MRDA.labels
    )
    end = End(meeting="standup", at=acts[-1].end, last_seq=len(acts))
    path.write_bytes(b"".join(encode_json(event) + b"\n" for event in (start, *acts, *others, end)))
    return path


def repeat_acts(times):
    return [
        replace(
            create_act(7 * n + a.seq, a.speaker, a.label, a.text, 14 * n + a.start), importance=0.5
        )
        for n in range(times)
        for a in ACTS
    ]
