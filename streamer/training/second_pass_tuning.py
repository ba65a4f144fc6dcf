"""Tunes the second-pass decoder on development meetings with simulated errors in both passes."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace as replace_dataclass

from msgspec.structs import replace

from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.events import Start
from streamer.core.types import (
    CHUNK_S,
    ClockUpdate,
    Phrase,
    RecognitionUpdate,
    SecondPassResult,
    Update,
)
from streamer.corpora.base import LabeledMeeting
from streamer.corpora.simulated_asr import (
    SECOND_PASS_PROFILE,
    load_bundled_profile,
    simulate_errors,
)
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.scorers.model import Model, Tuning
from streamer.decoder.second_pass import SecondPassDecoder
from streamer.decoder.speaker_decoder import CommittedAct
from streamer.decoder.timeline import Timeline
from streamer.evaluation.trials import Trial, create_recognized_trial
from streamer.pipeline.processor import PendingTranscript, UpdateProcessor
from streamer.training.recipes import SecondPassSearchSpace
from streamer.training.tuning import calibrate_confidence, score_trials

_FIRST_ERROR_RATE, _SECOND_ERROR_RATE = 0.4, 0.27


class _SimulatedSecondPass:
    """Transcribes a phrase as the words of `meeting` whose midpoints lie within it."""

    name = "simulated"

    def __init__(self, meeting: LabeledMeeting) -> None:
        self._words = {
            speaker: deque(each.words) for speaker, each in meeting.words_by_speaker.items()
        }

    def accept_audio(self, chunk: SpeechChunk) -> None:
        pass

    def submit(self, phrase: Phrase) -> PendingTranscript:
        queue, words = self._words.get(phrase.speaker, deque()), []
        while queue and (midpoint := (queue[0].start + queue[0].end) / 2) < phrase.end:
            word = queue.popleft()
            words += [word] * (midpoint > phrase.start)
        return lambda: words


def _simulate_passes(meeting: LabeledMeeting, model: Model, rule: CommitRule) -> Trial:
    """Run the processor on two independent simulations of recognition errors."""
    first_pass = simulate_errors(meeting, load_bundled_profile(), _FIRST_ERROR_RATE)
    second_pass = simulate_errors(
        meeting, load_bundled_profile(SECOND_PASS_PROFILE), _SECOND_ERROR_RATE, seed=1
    )

    def generate_updates() -> Iterator[Update]:
        chunk_count = 0
        for update in first_pass.generate_updates():
            while (chunk_count + 1) * CHUNK_S < update.at:
                yield ClockUpdate((chunk_count := chunk_count + 1) * CHUNK_S)
            yield update

    start = Start(meeting="", first_pass="simulated")
    processor = UpdateProcessor(start, model, rule, second_pass=_SimulatedSecondPass(second_pass))
    output = processor.process(generate_updates())
    log = [item for item in output if isinstance(item, RecognitionUpdate | SecondPassResult)]
    return create_recognized_trial(meeting, log, "transcript")


def _decode_trial(trial: Trial, model: Model, rule: CommitRule) -> list[CommittedAct]:
    decoder, acts = SecondPassDecoder(model, rule, timeline := Timeline()), []
    for update in trial.updates:
        acts += decoder.advance(update.at)
        if isinstance(update, RecognitionUpdate):
            acts += decoder.process_update(update, list(timeline.process_update(update)))
        else:
            acts += decoder.process_result(update)
    speakers = dict.fromkeys(update.speaker for update in trial.updates)
    return acts + decoder.advance(math.inf) + decoder.close(speakers)


def tune_second_pass(
    model: Model, meetings: Sequence[LabeledMeeting], space: SecondPassSearchSpace
) -> Tuning:
    """Select the act penalty, and calibrate. `model` must have its first-pass tuning."""
    rule, results = model.get_commit_rule("balanced"), []
    trials = [_simulate_passes(meeting, model, rule) for meeting in meetings]
    for penalty in space.act_penalties:
        tuning = replace(model.tuning, act_penalty=penalty, join_cost=space.join_cost)
        candidate = replace_dataclass(model, tuning=tuning)
        result = score_trials(
            candidate, trials, [_decode_trial(t, candidate, rule) for t in trials]
        )
        result.log_summary(f"second pass, act penalty {penalty}")
        results.append((tuning, result))
    tuning, result = min(results, key=lambda pair: pair[1].compute_error(space.objective))
    return calibrate_confidence(tuning, [result])
