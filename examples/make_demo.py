"""Synthesizes the demo's script with Piper, as one track for each speaker.

    python examples/make_demo.py OUTPUT_DIRECTORY

Requires the `voices` extra. Piper samples random noise, so the output differs between runs.
"""

import sys
from pathlib import Path

import av
import numpy as np

from streamer.core.types import SAMPLE_RATE
from streamer.corpora.simulated_audio import TTS_VOICES, synthesize_speech

SPEAKER_VOICES = dict(zip(("ana", "ben", "cleo"), TTS_VOICES, strict=True))

# (speaker, gap in seconds after the latest end so far, text). A negative gap is an overlap.
SCRIPT = [
    ("ana", 0.6, "Okay, let's get started."),
    ("ana", 0.7, "We have to decide what goes into the next release."),
    ("ana", 0.7, "How is the new search page going?"),
    ("ben", 0.5, "It's almost done."),
    ("ben", 0.6, "I fixed the last problem yesterday, and it is a lot faster than the old one."),
    ("cleo", -2.2, "Right."),
    ("cleo", 0.5, "Did you test it on a phone?"),
    ("ben", 0.4, "No, not yet."),
    ("ben", 0.6, "I was thinking that maybe we could just ship it and then"),
    ("cleo", -0.4, "Sorry, but half of our customers use a phone."),
    ("cleo", 0.6, "If the page breaks for them, they will all be calling us on Monday."),
    ("ana", -2.0, "Yeah."),
    ("ben", 0.4, "That's true."),
    ("ana", 0.7, "How long does it take to test it?"),
    ("ben", 0.6, "About two days, I think."),
    (
        "ana",
        0.6,
        "Maybe we should move the release to Friday, so that we have time to do it right.",
    ),
    ("ben", -2.1, "Yeah."),
    ("cleo", 0.4, "That sounds good to me."),
    ("cleo", 0.6, "I can write the release notes tomorrow."),
    ("ana", 0.5, "Great, thank you."),
    ("ana", 0.8, "And what should we tell the sales team?"),
]


def synthesize_tracks() -> dict[str, np.ndarray]:
    utterances, turn_end = [], 0
    for speaker, gap_s, text in SCRIPT:
        samples, offset = (
            synthesize_speech(SPEAKER_VOICES[speaker], text),
            turn_end + round(gap_s * SAMPLE_RATE),
        )
        utterances.append((speaker, offset, samples))
        turn_end = max(turn_end, offset + len(samples))
    tracks = {
        speaker: np.zeros(turn_end + 3 * SAMPLE_RATE, np.float32) for speaker in SPEAKER_VOICES
    }
    for speaker, offset, samples in utterances:
        tracks[speaker][offset : offset + len(samples)] += samples
    return tracks


def write_opus(path: Path, samples: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        container.metadata["comment"] = "Synthetic speech, voiced with Piper"
        stream = container.add_stream("libopus", SAMPLE_RATE, layout="mono")
        stream.bit_rate = 28_000
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux(stream.encode(frame) + stream.encode(None))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, track in synthesize_tracks().items():
        write_opus(output_directory / f"{name}.opus", track)
