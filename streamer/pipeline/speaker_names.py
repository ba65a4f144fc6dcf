"""The display names that the user gives to speakers during a run. Acts keep their `speaker`."""

import unicodedata
from collections.abc import Iterable, Mapping

from streamer.core.errors import StreamerError, check_name
from streamer.core.events import Act, Event
from streamer.session_log.reader import SpeakerNameRecord


class SpeakerNames:
    def __init__(self, speakers: Iterable[str], names: Mapping[str, str]) -> None:
        self.speakers = list(dict.fromkeys([*speakers, *names]))
        self.names = dict(names)
        self.last_speaker: str | None = None

    def process_events(self, events: Iterable[Event]) -> None:
        for act in (event for event in events if isinstance(event, Act)):
            self.last_speaker = act.speaker
            if act.speaker not in self.speakers:
                self.speakers.append(act.speaker)

    def set_name(self, speaker: str, name: str) -> list[SpeakerNameRecord]:
        """Return the records to log. Another speaker's `name` merges the two; "" removes a name."""
        if speaker not in self.speakers:
            raise StreamerError(f"{speaker!r:.40} has not spoken; name a `speaker` of an act.")
        if not isinstance(name, str):
            raise StreamerError(f"The name is {name!r:.40}; give a string.")
        if name := unicodedata.normalize("NFC", name.strip()):
            check_name(name, "speaker")
        name = name if name == speaker else self.names.get(name, name)
        merged = [other for other, current in self.names.items() if name and current == speaker]
        changes = {key: "" if name == key else name for key in (speaker, *merged)}
        self.names = {key: value for key, value in (self.names | changes).items() if value}
        return [SpeakerNameRecord(*pair) for pair in changes.items()]
