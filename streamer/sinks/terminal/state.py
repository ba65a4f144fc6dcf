"""The terminal view's model of a meeting: a bounded transcript and running statistics."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from statistics import median

from rich.segment import Segment

from streamer.core.errors import MAX_SPEAKERS
from streamer.core.events import NOT_ENGLISH, Act, Draft, End, Event, Gap, Start
from streamer.core.labels import is_backchannel
from streamer.utils.formatting import (
    describe_gap,
    is_answer_to,
    is_response_to,
    is_substantive_question,
)

MAX_ROWS = 1000
_MAX_INLINE_BACKCHANNELS = 6
_REORDER_ROWS = 10
_MAX_INLINE_DELAY_S = 3.0


@dataclass(eq=False)
class Row:
    start: float
    content: Act | str
    """An act, or a notice."""
    backchannels: list[Act] = field(default_factory=list)
    is_inline: bool = False
    """The row is a backchannel that is shown inside its parent row."""
    is_first_pass: bool = False
    render_cache: tuple[object, list[list[Segment]]] | None = None
    """The cache key and the lines of the last rendering."""


class ViewState:
    def __init__(self) -> None:
        self.start = Start(meeting="")
        self.rows: deque[Row] = deque(maxlen=MAX_ROWS)
        self.drafts: dict[str, Draft] = {}
        self.talk_s: dict[str, float] = {}
        self.names: Mapping[str, str] = {}
        self.label_counts: Counter[str] = Counter()
        self.open_questions: deque[Act] = deque(maxlen=20)
        self.lost_speakers: set[str | None] = set()
        self.position_s = 0.0
        self.gap_count = self.first_pass_act_count = self.non_english_gap_count = 0
        self._lags_s: deque[float] = deque(maxlen=20)

    def get_median_lag_s(self) -> float | None:
        return median(self._lags_s) if self._lags_s else None

    def get_display_name(self, speaker: str) -> str:
        return self.names.get(speaker, speaker)

    def compute_talk_shares(self) -> dict[str, float]:
        """Return the fraction of the talk time by display name, summed over its speakers."""
        shares, total_s = dict[str, float](), sum(self.talk_s.values()) or 1
        for speaker, talk_s in self.talk_s.items():
            if speaker not in self.start.mixed:
                name = self.get_display_name(speaker)
                shares[name] = shares.get(name, 0.0) + talk_s / total_s
        return shares

    @property
    def is_undiarized(self) -> bool:
        return len(self.start.speakers) == 1 and not (self.start.mixed or self.start.voices)

    def add_notice(self, text: str) -> None:
        self.rows.append(Row(self.position_s, text))

    def process_event(self, event: Event) -> None:
        if isinstance(event, Start):
            self.start, self.lost_speakers = event, set()
            self.talk_s = dict.fromkeys(event.speakers[:MAX_SPEAKERS], 0.0) | self.talk_s
        elif isinstance(event, Draft):
            if event.text and len(self.drafts) <= MAX_SPEAKERS:
                self.drafts[event.speaker] = event
            else:
                self.drafts.pop(event.speaker, None)
        elif isinstance(event, Gap):
            self.add_notice(describe_gap(event))
            if event.cause == NOT_ENGLISH:
                self.non_english_gap_count += not event.ongoing
            else:
                (self.lost_speakers.add if event.ongoing else self.lost_speakers.discard)(
                    event.speaker
                )
                self.gap_count += not event.ongoing
        elif isinstance(event, Act):
            self._add_act(event)
        if isinstance(event, Draft | End):
            self.position_s = max(self.position_s, event.at)

    def _add_act(self, act: Act) -> None:
        self.position_s = max(self.position_s, act.committed_at)
        self._lags_s.append(act.committed_at - act.end)
        self.label_counts[act.label] += 1
        if act.speaker in self.talk_s or len(self.talk_s) < MAX_SPEAKERS:
            self.talk_s[act.speaker] = self.talk_s.get(act.speaker, 0.0) + act.end - act.start
        for question in [q for q in self.open_questions if self._is_answer(act, q)]:
            self.open_questions.remove(question)

        row, recent_rows = Row(act.start, act), list(islice(reversed(self.rows), _REORDER_ROWS))
        row.is_first_pass = act.recogniser == self.start.first_pass
        self.first_pass_act_count += row.is_first_pass
        acts = [(r, r.content) for r in recent_rows if isinstance(r.content, Act)]
        # A quick answer can be committed before its question is.
        if is_substantive_question(act) and not any(
            is_response_to(a, act, list(self.talk_s)) for _, a in acts
        ):
            self.open_questions.append(act)
        if is_backchannel(act.label):
            parents = (r for r, a in acts if self._can_inline(r, a, act))
            _inline_backchannel(row, next(parents, None))
        else:
            # A backchannel is often committed before the long act that it overlaps.
            for other_row, other_act in reversed(acts):
                if (
                    is_backchannel(other_act.label)
                    and not other_row.is_inline
                    and other_act.start >= act.start
                ):
                    _inline_backchannel(
                        other_row, row if self._can_inline(row, act, other_act) else None
                    )
        if len(self.rows) == MAX_ROWS:
            self.rows.popleft()
        self.rows.insert(len(self.rows) - sum(r.start > act.start for r in recent_rows), row)

    def _is_answer(self, act: Act, question: Act) -> bool:
        if act.importance is None:  # The act is from a log without `replies_to`.
            return is_response_to(act, question, list(self.talk_s))
        return is_answer_to(act, question)

    def _can_inline(self, row: Row, act: Act, backchannel: Act) -> bool:
        is_near = act.start <= backchannel.start <= act.end + _MAX_INLINE_DELAY_S
        is_other_speaker = act.speaker != backchannel.speaker or len(self.talk_s) == 1
        has_capacity = (
            not is_backchannel(act.label) and len(row.backchannels) < _MAX_INLINE_BACKCHANNELS
        )
        return is_near and is_other_speaker and has_capacity


def _inline_backchannel(row: Row, parent: Row | None) -> None:
    if parent and isinstance(row.content, Act):
        parent.backchannels.append(row.content)
        row.is_inline = True
