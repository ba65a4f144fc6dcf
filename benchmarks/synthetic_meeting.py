"""Synthesizes the start of an AMI meeting with Piper, as a directory of tracks with a manifest.

python -m benchmarks.synthetic_meeting AMI_DIRECTORY MEETING MINUTES OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from streamer.corpora.ami import open_ami
from streamer.corpora.simulated_audio import synthesize_meeting
from streamer.evaluation.benchmark import write_wav


def main(ami, name, minutes, output):
    duration_s, directory = 60 * float(minutes), Path(output)
    meeting = open_ami(Path(ami)).read_meeting(name).crop_interval(0, duration_s)
    if not meeting.acts:
        sys.exit(f"The first {minutes} minutes of {name} have no speech; increase MINUTES.")
    directory.mkdir()
    rows = ["file\tmeeting\toffset_s\tduration_s\n"]
    for speaker, track in zip(meeting.words_by_speaker, synthesize_meeting(meeting), strict=True):
        write_wav(directory / f"{speaker}.wav", track[None])
        rows.append(f"{speaker}.wav\t{name}\t0\t{duration_s}\n")
    (directory / "manifest.tsv").write_text("".join(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
