"""Dialogue act error rate (DER) without word times, on AMI meetings in Teams' subtitle format.

    python -m benchmarks.cues AMI_DIRECTORY [MEETING]...

Word time interpolation was tuned on ES2003a, ES2011a, IS1008a and TS3004a, so others are the default.
"""

import sys
import tempfile
from html import escape
from pathlib import Path

from webvtt import Timestamp

from streamer.corpora.ami import open_ami, read_sentences
from streamer.corpora.base import LabeledMeeting
from streamer.evaluation.runner import run_trial, sum_error_counts
from streamer.evaluation.trials import Trial, create_reference_trial
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.transcripts.transcript import Transcript

MEETINGS = ("ES2003b", "ES2011c", "IS1008d", "TS3004b")
MAX_CUE_S, TURN_PAUSE_S = 10, 1


def add_punctuation(meeting, directory):
    punctuated_words = {
        (act.speaker, word.start, word.end, word.word.rstrip(".,?")): word
        for act in read_sentences(directory, meeting.name).acts
        for word in act.words
    }
    acts = (
        act._replace(
            words=tuple(
                punctuated_words.get((act.speaker, w.start, w.end, w.word), w) for w in act.words
            )
        )
        for act in meeting.acts
    )
    return LabeledMeeting(meeting.name, tuple(acts))


def split_into_cues(meeting, ends_turn):
    """Return (speaker, words) cues. `ends_turn(pause_s, speaker_changed)` decides where one ends."""
    all_words = [
        (speaker, word)
        for speaker, speaker_words in meeting.words_by_speaker.items()
        for word in speaker_words.words
    ]
    cues, open_cues, last_speaker = [], {}, None
    for speaker, word in sorted(all_words, key=lambda pair: pair[1].start):
        cue = open_cues.get(speaker)
        if (
            not cue
            or word.end - cue[0].start > MAX_CUE_S
            or ends_turn(word.start - cue[-1].end, speaker != last_speaker)
        ):
            cue = open_cues[speaker] = []
            cues.append((speaker, cue))
        cue.append(word)
        last_speaker = speaker
    return cues


TURN_RULES = {
    "a pause": lambda pause_s, speaker_changed: pause_s > TURN_PAUSE_S,
    "another's word": lambda pause_s, speaker_changed: speaker_changed,
}


def create_cue_trial(meeting, ends_turn):
    text = "WEBVTT\n" + "".join(
        f"\n{Timestamp.from_seconds(words[0].start)} --> {Timestamp.from_seconds(words[-1].end)}\n"
        f"<v {speaker}>{escape(' '.join(word.word for word in words))}</v>\n"
        for speaker, words in split_into_cues(meeting, ends_turn)
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "meeting.vtt"
        path.write_text(text, "utf-8")
        updates = list(Transcript([path]).read_updates())
    return Trial(
        meeting.name, updates, meeting.acts, create_reference_trial(meeting).reference_act_indices
    )


def compute_der(trials, model):
    runs = (run_trial(trial, model, model.get_commit_rule("balanced")) for trial in trials)
    return sum_error_counts(run.error_counts for run in runs).compute_rate("der")


def main(directory, *names):
    ami, model = open_ami(Path(directory)), load_model(get_bundled_model_path("ami", "neural"))
    unpunctuated = [ami.read_meeting(name) for name in names or MEETINGS]
    print(f"DER on {sum(len(meeting.acts) for meeting in unpunctuated)} acts")
    for title, meetings in (
        ("Punctuated", [add_punctuation(m, Path(directory)) for m in unpunctuated]),
        ("Bare", unpunctuated),
    ):
        print(
            f"{title}, with word times: {compute_der(map(create_reference_trial, meetings), model):.1f}"
        )
        for rule_name, ends_turn in TURN_RULES.items():
            trials = (create_cue_trial(meeting, ends_turn) for meeting in meetings)
            print(f"{title}, cues that end at {rule_name}: {compute_der(trials, model):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
