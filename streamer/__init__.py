"""Live dialogue act recognition for meetings."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamer.api import PushSession, Session, live, replay, stream
    from streamer.asr.base import PhraseRecognizer, StreamingRecognizer, StreamResult
    from streamer.core.errors import StreamerError
    from streamer.core.events import Act, Draft, End, Event, Gap, Start
    from streamer.core.types import Word
    from streamer.pipeline.config import Options
    from streamer.sinks.mqtt.reorder_buffer import Hole
    from streamer.sinks.mqtt.subscriber import MissingActsError, subscribe

__all__ = [
    "Act",
    "Draft",
    "End",
    "Event",
    "Gap",
    "Hole",
    "MissingActsError",
    "Options",
    "PhraseRecognizer",
    "PushSession",
    "Session",
    "Start",
    "StreamResult",
    "StreamerError",
    "StreamingRecognizer",
    "Word",
    "live",
    "replay",
    "stream",
    "subscribe",
]

# ONNX Runtime reads this once, on import. Set here, it reaches worker processes too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported lazily, so that a subscriber or `--help` does not load the pipeline.
_EXPORTS = {
    "api": ["PushSession", "Session", "live", "replay", "stream"],
    "asr.base": ["PhraseRecognizer", "StreamResult", "StreamingRecognizer"],
    "core.errors": ["StreamerError"],
    "core.events": ["Act", "Draft", "End", "Event", "Gap", "Start", "Word"],
    "pipeline.config": ["Options"],
    "sinks.mqtt.subscriber": ["Hole", "MissingActsError", "subscribe"],
}


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"streamer.{module}"), name)
    raise AttributeError(f"module 'streamer' has no attribute {name!r}")
