"""Runs the pipeline in this process, without a broker, and prints the questions in a recording.

python examples/in_process.py INPUT...
"""

import sys

import streamer

with streamer.replay(*sys.argv[1:], options=streamer.Options(commit="accurate")) as session:
    for event in session:
        if isinstance(event, streamer.Act) and event.label == "question":
            print(f"{event.start:7.1f} s  {event.speaker!r} asked {event.text!r}")
        elif isinstance(event, streamer.Gap):
            print(f"{event.start:7.1f} s  audio is missing ({event.reason})")
