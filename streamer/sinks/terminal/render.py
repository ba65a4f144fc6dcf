"""Renders a `ViewState` as lines of styled segments. User text is never parsed as markup."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, islice
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from streamer.core.events import Act, Draft
from streamer.core.text import escape_control_characters
from streamer.sinks.terminal.state import Row, ViewState
from streamer.utils.formatting import (
    format_sentence,
    format_text,
    format_timestamp,
    get_label_color,
)

Line = list[Segment]

VIEW_KEYS = "f filter  a all  ↑↓ scroll  q quit"
_BOLD, _DIM, _BAR = Style(bold=True), Style(dim=True), Style(reverse=True)
_WARNING = Style(color="red", bold=True)
_METER_CELLS = 6
_METER_RANGE_DB = 54
_LABEL_WIDTH = 13
_SHORT_LABELS = {
    "comment_understanding": "understanding",
    "elicit_assessment": "elicit_assess",
    "elicit_offer_or_suggestion": "elicit_offer",
    "elicit_comment_understanding": "elicit_underst",
}


class Indicators(NamedTuple):
    """Status that does not come from events. `keys` is the text of the bottom bar."""

    states: Sequence[str] = ()
    levels: Sequence[float] = ()
    position_s: float = 0.0
    keys: str = ""


def draw_screen(
    console: Console,
    view: ViewState,
    indicators: Indicators,
    label_filter: str | None,
    scroll_offset: int,
) -> tuple[list[Line], int]:
    """Return the screen's lines, and `scroll_offset` clamped to the length of the transcript."""
    width, height = console.size
    lag_s, position_s = view.get_median_lag_s(), max(view.position_s, indicators.position_s)
    lag = "lag -" if lag_s is None else f"lag {lag_s:.1f} s"
    states = "  ".join([format_timestamp(position_s), *indicators.states, lag])
    title = _fit_text(view.start.meeting, max(width - cell_len(states) - 3, 1))
    header = [[Segment(f" {title} {states} ", _BAR)]]
    header += _draw_speakers(view, indicators.levels, width, max(height // 6, 1))
    if view.is_undiarized:
        header.append([Segment("One microphone: diarization is off.", _BOLD)])
    modes = [f"only {escape_control_characters(label_filter)}"] if label_filter else []
    header.append(_draw_rule(", ".join(modes + ["scrolled back"] * bool(scroll_offset)), width))

    footer = [
        _draw_draft(view, d, width) for d in islice(view.drafts.values(), max(height // 6, 1))
    ]
    if questions := list(view.open_questions):
        footer.append(_draw_rule(f"Open questions: {len(questions)}", width))
        for act in questions[-max(height // 12, 1) :]:
            text = _fit_text(_format_question(view, act), width)
            footer.append([Segment(text, Style(color="yellow"))])
    key_help = set_cell_size(escape_control_characters(f" {indicators.keys}"), width)
    footer.append([Segment(key_help, _BAR)])

    body_height = max(height - len(header) - len(footer), 0)
    lines = list(
        islice(draw_transcript(console, view, width, label_filter), body_height + scroll_offset)
    )
    scroll_offset = max(min(scroll_offset, len(lines) - body_height), 0)
    body = [Line()] * (body_height + scroll_offset - len(lines)) + lines[scroll_offset:][::-1]
    return [*header, *body, *footer][:height], scroll_offset


def draw_transcript(
    console: Console, view: ViewState, width: int, label_filter: str | None
) -> Iterator[Line]:
    """Yield the transcript's lines, newest first."""
    name_width = _compute_name_width(view)
    for row in reversed(view.rows):
        is_match = isinstance(row.content, Act) and row.content.label == label_filter
        if is_match if label_filter else not row.is_inline:
            yield from reversed(_draw_row(console, view, row, width, name_width))


def format_summary(view: ViewState) -> Text:
    """Return the statistics that are printed when the view closes."""
    act_count = view.label_counts.total()
    lines = [f"{view.start.meeting}: {act_count} acts in {format_timestamp(view.position_s)}."]
    if act_count:
        counts = (f"{count} {label}" for label, count in view.label_counts.most_common())
        shares = (f"{name} {share:.0%}" for name, share in view.compute_talk_shares().items())
        lines += [f"Acts: {', '.join(counts)}", f"Talk time: {', '.join(shares)}"]
    if view.is_undiarized:
        lines.append("One microphone: diarization was off.")
    totals = {
        "Acts without the second pass, in italics": view.first_pass_act_count,
        "Gaps in the audio": view.gap_count + len(view.lost_speakers),
        "Non-English segments": view.non_english_gap_count,
    }
    lines += [f"{title}: {count}." for title, count in totals.items() if count]
    lines += [f"Open question: {_format_question(view, act)}" for act in view.open_questions]
    return Text("\n".join(map(escape_control_characters, lines)))


def _draw_row(
    console: Console, view: ViewState, row: Row, width: int, name_width: int
) -> list[Line]:
    cache_key = (width, name_width, view.names, len(row.backchannels))
    if row.render_cache is None or row.render_cache[0] != cache_key:
        prefix = [Segment(f"{format_timestamp(row.start)} ", _DIM)]
        if isinstance(act := row.content, Act):
            name = _fit_text(view.get_display_name(act.speaker), name_width)
            label = _fit_text(_SHORT_LABELS.get(act.label, act.label), _LABEL_WIDTH + 1)
            prefix += [
                Segment(f"{name} ", _BOLD),
                Segment(f"{label} ", Style(color=get_label_color(act.label))),
            ]
            text = Text().append(format_sentence(act), "italic" if row.is_first_pass else None)
            for backchannel in row.backchannels:
                words = format_text(backchannel.text).rstrip(".,")
                suffix = f" ({view.get_display_name(backchannel.speaker)}: {words})"
                text.append(escape_control_characters(suffix), "green")
        else:
            text = Text.assemble((escape_control_characters(f"! {act}"), _WARNING))
        indent = sum(segment.cell_length for segment in prefix)
        lines = [
            [*(prefix if index == 0 else [Segment(" " * indent)]), *line.render(console)]
            for index, line in enumerate(text.wrap(console, max(width - indent, 10)))
        ]
        row.render_cache = (cache_key, lines)
    return row.render_cache[1]


def _draw_speakers(
    view: ViewState, levels: Sequence[float], width: int, max_lines: int
) -> list[Line]:
    """Draw a grid of names. A diarized channel has the meter, and its speakers the talk shares."""
    name_width, shares, cells = _compute_name_width(view), view.compute_talk_shares(), []
    speaker_levels = dict(zip(view.start.speakers, levels, strict=False))
    first_speakers = {view.get_display_name(speaker): speaker for speaker in reversed(view.talk_s)}
    for name in dict.fromkeys(map(view.get_display_name, view.talk_s)):
        cell, speaker = [Segment(f"{_fit_text(name, name_width)} ", _BOLD)], first_speakers[name]
        if speaker in view.lost_speakers:
            cell.append(Segment("LOST".ljust(_METER_CELLS), _WARNING))
        elif levels:
            level = speaker_levels.get(speaker)
            cell.append(Segment(" " * _METER_CELLS) if level is None else _draw_meter(level))
        cells.append([*cell, Segment(f"{shares[name]:5.0%}   " if name in shares else " " * 8)])
    column_count = max(1, (width + 3) // (name_width + _METER_CELLS + 9))
    if len(cells) > (max_cells := column_count * max_lines):
        cells[max_cells - 1 :] = [[Segment(f"and {len(cells) - max_cells + 1} more")]]
    rows = batched(cells, column_count, strict=False)
    return [[segment for cell in row for segment in cell] for row in rows]


def _draw_meter(level: float) -> Segment:
    """Draw a linear amplitude, where 1 is full scale, on a decibel scale."""
    cell_count = math.ceil(_METER_CELLS * (1 + 20 * math.log10(level + 1e-9) / _METER_RANGE_DB))
    bar = ("█" * cell_count).ljust(_METER_CELLS, "·")[:_METER_CELLS]
    return Segment("CLIPS!", _WARNING) if level >= 0.999 else Segment(bar, Style(color="green"))


def _draw_draft(view: ViewState, draft: Draft, width: int) -> Line:
    name = _fit_text(view.get_display_name(draft.speaker), _compute_name_width(view))
    prefix = f"    … {name} {_fit_text('(draft)', _LABEL_WIDTH + 1)} "
    text = escape_control_characters(format_text(draft.text))
    text_width = max(width - cell_len(prefix), 2)
    return [
        Segment(prefix + (text if len(text) <= text_width else "…" + text[1 - text_width :]), _DIM)
    ]


def _draw_rule(title: str, width: int) -> Line:
    return [Segment(f"── {title} ".ljust(width, "─") if title else "─" * width, _DIM)]


def _format_question(view: ViewState, act: Act) -> str:
    name = view.get_display_name(act.speaker)
    return f"{format_timestamp(act.start)} {name}: {format_sentence(act)}"


def _fit_text(text: str, width: int) -> str:
    """Escape `text`, and pad or truncate it to `width` cells."""
    text = escape_control_characters(text)
    return (
        set_cell_size(text, width - 1) + "…"
        if cell_len(text) > width
        else set_cell_size(text, width)
    )


def _compute_name_width(view: ViewState) -> int:
    names = (escape_control_characters(view.get_display_name(speaker)) for speaker in view.talk_s)
    return min(max([4, *map(cell_len, names)]), 12)
