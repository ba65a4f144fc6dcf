"""An assistant that keeps speaking through backchannels, but yields to an interruption.

    python examples/assistant.py             listens to the default microphone
    python examples/assistant.py INPUT...    listens to a recording

It prints what it would do if it were speaking. Drafts precede acts by about a second, so it yields
as soon as a draft is too long to be a backchannel.
"""

import sys
from collections.abc import Iterable, Iterator

import streamer

MAX_BACKCHANNEL_WORDS = 2


def is_interruption(event: streamer.Draft | streamer.Act) -> bool:
    if isinstance(event, streamer.Act):
        return event.label != "backchannel"
    return len(event.text.split()) > MAX_BACKCHANNEL_WORDS


def generate_reactions(events: Iterable[streamer.Event]) -> Iterator[str]:
    floor_holders: set[str] = set()
    for event in events:
        if not isinstance(event, streamer.Draft | streamer.Act):
            continue
        if not event.text:
            floor_holders.discard(event.speaker)
        elif event.speaker in floor_holders:
            continue
        elif is_interruption(event):
            floor_holders.add(event.speaker)
            yield f"yields to {event.speaker!r}: {event.text!r}"
        elif isinstance(event, streamer.Act):
            yield f"continues through {event.speaker!r}: {event.text!r}"


if __name__ == "__main__":
    inputs, options = sys.argv[1:], streamer.Options(commit="fast", drafts=True)
    with (
        streamer.replay(*inputs, options=options) if inputs else streamer.live(options=options)
    ) as session:
        for reaction in generate_reactions(session):
            print(reaction, flush=True)
