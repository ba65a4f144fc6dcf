"""Formats a meeting as each tool does. A meeting is a list of (speaker, words) turns."""

import json
import random
import re
from html import escape

from streamer.core.types import Word
from tests.transcripts.helpers import join_words

NAMES = ["Ana Silva", "Zoë O'Neil", "Okoro, Ben", "cleo"]
VOCABULARY = "we should ship the follow-up café it's $1,500 R&D 42 NaN, plan: okay, déjà 3<4 U.S. yeah".split()


def generate_meeting(seed, turns=12):
    rng, time_cs, meeting = random.Random(seed), 100, []
    for _ in range(turns):
        texts = rng.choices(VOCABULARY, k=rng.randint(1, 12))
        texts[-1] = texts[-1].rstrip(",:.") + rng.choice(".?")
        words = []
        for word in texts:
            start = time_cs + rng.choice([0, 0, 30])
            time_cs = start + rng.randint(10, 60)
            words.append(Word(word, start / 100, time_cs / 100))
        meeting.append((rng.choice(NAMES), words))
        time_cs += rng.randint(5, 300)
    return meeting


def flatten_words(meeting):
    return [(speaker, word) for speaker, words in meeting for word in words]


def to_milliseconds(seconds):
    return round(seconds * 1000)


def format_timestamp(seconds, separator="."):
    return f"{int(seconds // 3600):02}:{int(seconds // 60 % 60):02}:{seconds % 60:06.3f}".replace(
        ".", separator
    )


def format_timing(words, separator="."):
    return f"{format_timestamp(words[0].start, separator)} --> {format_timestamp(words[-1].end, separator)}"


def get_times(words):
    return {"start": words[0].start, "end": words[-1].end}


def split_subwords(word):
    """Split a word as Whisper's tokenizer might."""
    middle = round((word.start + word.end) / 2, 3)
    return (
        [Word(" " + word.word[:2], word.start, middle), Word(word.word[2:], middle, word.end)]
        if word.word[2:].isalpha()
        else [Word(" " + word.word, word.start, word.end)]
    )


def format_teams(meeting):
    return "WEBVTT\n" + "".join(
        f"\n0f8fad5b-d9cb-469f-a165-70867728950e/{n}-0\n{format_timing(words)}\n<v {speaker}>{escape(join_words(words[:6]))}\n{escape(join_words(words[6:]))}</v>\n"
        for n, (speaker, words) in enumerate(meeting)
    )


def format_zoom(meeting):
    return "WEBVTT\n" + "".join(
        f"\n{n}\n{format_timing(words)}\n{speaker}: {join_words(words)}\n"
        for n, (speaker, words) in enumerate(meeting, 1)
    )


def format_srt(meeting):
    return "".join(
        f"{n}\n{format_timing(words, ',')}\n[{speaker}]: <i>{join_words(words)}</i>\n\n"
        for n, (speaker, words) in enumerate(meeting, 1)
    )


def format_youtube(meeting):
    cues, previous_line = ["WEBVTT\nKind: captions\nLanguage: en\n"], " "
    for _, words in meeting:
        line = escape(words[0].word) + "".join(
            f"<{format_timestamp(w.start)}><c> {escape(w.word)}</c>" for w in words[1:]
        )
        cues.append(f"{format_timing(words)} align:start position:0%\n{previous_line}\n{line}\n")
        previous_line, end = escape(join_words(words)), words[-1].end
        cues.append(
            f"{format_timestamp(end)} --> {format_timestamp(end + 0.01)} align:start position:0%\n{previous_line}\n \n"
        )
    return "\n".join(cues)


def format_ctm(meeting):
    return "".join(
        f"m {NAMES.index(speaker)} {w.start} {w.end - w.start:.2f} {w.word}\n"
        for speaker, w in flatten_words(meeting)
    )


def format_whisper(meeting):
    return {
        "segments": [
            {
                **get_times(words),
                "text": " " + join_words(words),
                "words": [
                    {"word": p.word, **get_times([p])} for w in words for p in split_subwords(w)
                ],
            }
            for _, words in meeting
        ]
    }


def format_whisperx(meeting):
    return {
        "segments": [
            {
                **get_times(words),
                "text": join_words(words),
                "speaker": speaker,
                "words": [{"word": w.word, **get_times([w]), "score": float("nan")} for w in words],
            }
            for speaker, words in meeting
        ]
    }


def format_openai_diarized(meeting):
    return {
        "task": "transcribe",
        "segments": [
            {"id": "seg", **get_times(words), "speaker": speaker, "text": join_words(words)}
            for speaker, words in meeting
        ],
    }


def format_openai_words(meeting):
    return {
        **format_openai_diarized(meeting),
        "words": [{"word": w.word, **get_times([w])} for _, w in flatten_words(meeting)],
    }


def format_openai_bare_words(meeting):
    """The API omits punctuation from its words, and splits words at internal punctuation."""
    words = [
        {"word": piece, **get_times([w])}
        for _, w in flatten_words(meeting)
        for piece in re.findall(r"[\w'\u0300-\u036f]+", w.word)
    ]
    return {"text": " ".join(join_words(words) for _, words in meeting), "words": words}


def format_openai_bare_words_and_segments(meeting):
    return format_openai_diarized(meeting) | format_openai_bare_words(meeting)


def get_offsets(words):
    return {
        "offsets": {"from": to_milliseconds(words[0].start), "to": to_milliseconds(words[-1].end)}
    }


def format_whisper_cpp(meeting):
    return {
        "transcription": [
            {
                **get_offsets(words),
                "text": " " + join_words(words),
                "speaker": str(NAMES.index(speaker)),
            }
            for speaker, words in meeting
        ]
    }


def format_whisper_cpp_full(meeting):
    document = format_whisper_cpp(meeting)
    for segment, (_, words) in zip(document["transcription"], meeting, strict=True):
        tokens = [{"text": p.word, **get_offsets([p])} for w in words for p in split_subwords(w)]
        segment["tokens"] = [{"text": "[_BEG_]"}, *tokens, {"text": "[_TT_150]"}]
    return document


def format_whisper_cpp_by_piece(meeting):
    return {
        "transcription": [
            {**get_offsets([p]), "text": p.word}
            for _, w in flatten_words(meeting)
            for p in split_subwords(w)
        ]
    }


def format_deepgram_channel(meeting):
    words = [
        {"word": "x", "punctuated_word": w.word, **get_times([w]), "speaker": NAMES.index(speaker)}
        for speaker, w in flatten_words(meeting)
    ]
    return {"alternatives": [{"words": words}, {"words": words[:1]}]}


def format_deepgram(meeting):
    return {"results": {"channels": [format_deepgram_channel(meeting)]}}


def split_by_channel(meeting):
    return [[turn for turn in meeting if turn[0] == name] for name in NAMES]


def format_deepgram_channels(meeting):
    return {
        "results": {
            "channels": [format_deepgram_channel(turns) for turns in split_by_channel(meeting)]
        }
    }


def format_assemblyai(meeting):
    words = [
        {
            "text": w.word,
            "start": to_milliseconds(w.start),
            "end": to_milliseconds(w.end),
            "confidence": 0.9,
            "speaker": speaker,
        }
        for speaker, w in flatten_words(meeting)
    ]
    return {"status": "completed", "words": words, "utterances": None}


def format_elevenlabs(meeting):
    return {
        "words": [
            {"text": token, **get_times([w]), "type": kind, "speaker_id": speaker}
            for speaker, w in flatten_words(meeting)
            for token, kind in ((w.word, "word"), (" ", "spacing"), ("a thud", "audio_event"))
        ]
    }


def format_elevenlabs_channels(meeting):
    return {
        "transcripts": [
            format_elevenlabs([(None, words) for _, words in turns])
            for turns in split_by_channel(meeting)
        ]
    }


def generate_amazon_items(meeting):
    for speaker, word in flatten_words(meeting):
        stem, label = word.word.rstrip(".?,"), {"speaker_label": speaker} if speaker else {}
        yield {
            "type": "pronunciation",
            "start_time": str(word.start),
            "end_time": str(word.end),
            "alternatives": [{"content": stem}],
            **label,
        }
        if punctuation := word.word[len(stem) :]:
            yield {"type": "punctuation", "alternatives": [{"content": punctuation}], **label}


def format_amazon(meeting):
    return {"results": {"items": [*generate_amazon_items(meeting)]}}


def format_amazon_turns(meeting):
    turns = [
        {
            "start_time": str(words[0].start),
            "end_time": str(words[-1].end),
            "speaker_label": speaker,
        }
        for speaker, words in meeting
    ]
    return {
        "results": {
            "speaker_labels": {"segments": turns},
            "items": [*generate_amazon_items([(None, words) for _, words in meeting])],
        }
    }


def format_amazon_channels(meeting):
    channels = [
        {"items": [*generate_amazon_items([(None, words) for _, words in turns])]}
        for turns in split_by_channel(meeting)
    ]
    return {"results": {"channel_labels": {"channels": channels}}}


def format_sbv(meeting):
    return "".join(
        f"{format_timestamp(words[0].start)[1:]},{format_timestamp(words[-1].end)[1:]}\n{speaker}: {join_words(words)}\n\n"
        for speaker, words in meeting
    )


def format_otter(meeting):
    turns = (
        f"{speaker}  {format_timestamp(words[0].start)[4:8]}  \n{join_words(words)}\n\n"
        for speaker, words in meeting
    )
    return "".join(turns) + "Transcribed by https://otter.ai\n"


def format_zoom_captions(meeting):
    return "".join(
        f"[{speaker}] {format_timestamp((86_390 + words[0].start) % 86_400)[:8]}\n{join_words(words)}\n\n"
        for speaker, words in meeting
    )


def format_stm(meeting):
    return "".join(
        f"m 1 {NAMES.index(speaker)} {words[0].start} {words[-1].end} <o,f0,male> {join_words(words)}\n"
        for speaker, words in meeting
    )


def format_rttm(meeting):
    return "SPKR-INFO m 1 <NA> <NA> <NA> unknown 0 <NA>\n" + "".join(
        f"LEXEME m 1 {w.start} {w.end - w.start:.2f} {w.word} lex {NAMES.index(speaker)} <NA>\n"
        for speaker, w in flatten_words(meeting)
    )


def format_seglst(meeting):
    return [
        {"session_id": "m", "speaker": speaker, "words": join_words(words)}
        | {"start_time": str(words[0].start), "end_time": words[-1].end}
        for speaker, words in meeting
    ]


def format_vosk_list(meeting):
    return [
        {
            "result": [{"conf": 1.0, "word": w.word} | get_times([w]) for w in words],
            "text": join_words(words),
        }
        for _, words in meeting
    ]


def format_vosk_object(meeting):
    return format_vosk_list([("", [word for _, word in flatten_words(meeting)])])[0]


def format_vosk_concatenated(meeting):
    results = [{"partial": "we"}, *format_vosk_list(meeting), {"text": ""}]
    return "".join(json.dumps(result, indent=2) for result in results)


def format_vosk_alternatives(meeting):
    return [{"alternatives": [best, {"text": "wrong"}]} for best in format_vosk_list(meeting)]


def format_vosk_transcriber(meeting):
    terms = (
        [{"text": w.word, "type": "WORD"} | get_times([w]) for w in words] for _, words in meeting
    )
    return {
        "schemaVersion": "2.0",
        "monologues": [{"terms": result_terms} for result_terms in terms],
    }


def format_paragraph_speakers(meeting):
    return {
        "words": [{"text": word.word} | get_times([word]) for _, word in flatten_words(meeting)],
        "paragraphs": [{"speaker": speaker} | get_times(words) for speaker, words in meeting],
    }


def format_textgrid(tiers, is_long=False):
    """`tiers` maps each name to its (label, start, end) intervals."""
    fields = [("xmin =", 0), ("xmax =", 9999), ("tiers?", "<exists>"), ("size =", len(tiers))]
    for number, (name, intervals) in enumerate(tiers.items(), 1):
        fields += [(f"item [{number}]:\nclass =", '"IntervalTier"'), ("name =", f'"{name}"')]
        fields += [("xmin =", 0), ("xmax =", 9999), ("intervals: size =", len(intervals))]
        for index, (label, start, end) in enumerate(intervals, 1):
            fields += [(f"intervals [{index}]:\nxmin =", start), ("xmax =", end)]
            fields.append(("text =", '"' + label.replace('"', '""') + '"'))
    lines = (f"{key} {value} \n" if is_long else f"{value}\n" for key, value in fields)
    return 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n' + "".join(lines)


def format_textgrid_short(meeting):
    tiers = {name: [] for name in NAMES}
    for speaker, words in meeting:
        tiers[speaker].append((join_words(words), words[0].start, words[-1].end))
    return format_textgrid(tiers)


def format_textgrid_aligned(meeting):
    tiers = {f"{name} - {kind}": [] for name in NAMES for kind in ("words", "phones")}
    for speaker, word in flatten_words(meeting):
        tiers[f"{speaker} - words"].append((word.word, word.start, word.end))
        tiers[f"{speaker} - phones"].append(("AH0", word.start, word.end))
    return format_textgrid(tiers, is_long=True)


def make_speaker_formatter(pattern):
    return lambda speaker: pattern.format(NAMES.index(speaker))


def get_file_speaker(speaker):
    return "meeting"


# Each writer's suffix, its mapping of speaker names, and whether it preserves word times.
FORMATS = {
    format_teams: (".vtt", str, False),
    format_zoom: (".vtt", str, False),
    format_srt: (".srt", str, False),
    format_youtube: (".vtt", get_file_speaker, False),
    format_ctm: (".ctm", make_speaker_formatter("{}"), True),
    format_whisper: (".json", get_file_speaker, True),
    format_whisperx: (".json", str, True),
    format_openai_diarized: (".json", str, False),
    format_openai_words: (".json", str, True),
    format_openai_bare_words: (".json", get_file_speaker, True),
    format_openai_bare_words_and_segments: (".json", str, True),
    format_whisper_cpp: (".json", make_speaker_formatter("{}"), False),
    format_whisper_cpp_full: (".json", make_speaker_formatter("{}"), True),
    format_whisper_cpp_by_piece: (".json", get_file_speaker, True),
    format_deepgram: (".json", make_speaker_formatter("{}"), True),
    format_deepgram_channels: (".json", make_speaker_formatter("channel {0} speaker {0}"), True),
    format_assemblyai: (".json", str, True),
    format_elevenlabs: (".json", str, True),
    format_elevenlabs_channels: (".json", make_speaker_formatter("channel {}"), True),
    format_amazon: (".json", str, True),
    format_amazon_turns: (".json", str, True),
    format_amazon_channels: (".json", make_speaker_formatter("ch_{}"), True),
    format_sbv: (".sbv", str, False),
    format_otter: (".txt", str, False),
    format_zoom_captions: (".txt", str, False),
    format_stm: (".stm", make_speaker_formatter("{}"), False),
    format_rttm: (".rttm", make_speaker_formatter("{}"), True),
    format_seglst: (".json", str, False),
    format_vosk_list: (".json", get_file_speaker, True),
    format_vosk_object: (".json", get_file_speaker, True),
    format_vosk_concatenated: (".json", get_file_speaker, True),
    format_vosk_alternatives: (".json", get_file_speaker, True),
    format_vosk_transcriber: (".json", get_file_speaker, True),
    format_paragraph_speakers: (".json", str, True),
    format_textgrid_short: (".TextGrid", str, False),
    format_textgrid_aligned: (".TextGrid", str, True),
}


def serialize_meeting(writer, meeting):
    document = writer(meeting)
    return (
        document
        if isinstance(document, str)
        else json.dumps(document, indent=1, ensure_ascii=False)
    )
