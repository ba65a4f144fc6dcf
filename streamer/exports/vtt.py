"""WebVTT captions: a cue for each act, named by its `seq` and label."""

from html import escape

from streamer.core.text import escape_control_characters
from streamer.exports.document import UNFINISHED_NOTICE, MeetingDocument
from streamer.utils.formatting import describe_gap, format_sentence


def _format_cue_time(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:03}"


def render_vtt(document: MeetingDocument) -> str:
    cues = ["WEBVTT\n"]
    if not document.is_finished:
        cues.append(f"NOTE {UNFINISHED_NOTICE}\n")
    for gap in document.non_english_gaps:
        cues.append(f"NOTE {escape(describe_gap(gap), quote=False)}\n")
    for act in document.acts:
        start_ms = round(act.start * 1000)
        end_ms = max(round(act.end * 1000), start_ms + 1)
        label, speaker, text = (
            escape(escape_control_characters(part), quote=False)
            for part in (act.label, act.speaker, format_sentence(act))
        )
        times = f"{_format_cue_time(start_ms)} --> {_format_cue_time(end_ms)}"
        cues.append(f"{act.seq} {label}\n{times}\n<v {speaker}>{text}\n")
    return "\n".join(cues)
