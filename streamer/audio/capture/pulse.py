"""Lists the sources of PulseAudio or PipeWire, and pins a capture process to one of them.

When a source is removed, both servers move its streams to another. PipeWire can be configured not
to. PulseAudio cannot, through ALSA, so the stream's source is also verified for every block.
"""

import os
from contextlib import closing, suppress
from typing import Any

_PROCESS_ID_PROPERTY = "application.process.id"
_NO_RECONNECT = "node.dont-reconnect=true"


def list_server_sources() -> list[Any]:
    if (pulse := _connect_to_server()) is None:
        return []
    with closing(pulse):
        return pulse.source_list()


class SourceGuard:
    """Pins this process's capture stream to `source_name`, or else to its first source.

    It configures ALSA's plugins through the environment, so create it before PortAudio starts.
    """

    def __init__(self, source_name: str = "") -> None:
        self._source_name, self._pulse = source_name, _connect_to_server()
        self._stream_index: int | None = None
        self._source_index: int | None = None
        # PipeWire's own plugin does not report a stream's process ID.
        _append_properties(
            "PIPEWIRE_PROPS", f"{_NO_RECONNECT} {_PROCESS_ID_PROPERTY}={os.getpid()}"
        )
        _append_properties("PULSE_PROP", _NO_RECONNECT)
        if source_name:
            self.pin_source(source_name)

    def pin_source(self, name: str) -> Any:
        """Direct the next stream to the source `name`, and return the server's record of it."""
        sources = self._pulse.source_list() if self._pulse else ()
        if not (source := next((source for source in sources if source.name == name), None)):
            raise OSError("it is unplugged")
        self._source_name, self._source_index, self._stream_index = name, None, None
        # The device may be `default`, which need not return to a replugged source.
        os.environ.update(
            PULSE_SOURCE=name, PIPEWIRE_NODE=source.proplist.get("object.serial", name)
        )
        return source

    def find_call_monitor(self) -> str:
        """Return the name of the monitor of the output that plays a call.

        A call application may use its own output. It is identified as a process that also records.
        """
        if self._pulse is None:
            raise OSError("the sound server is not running")
        monitors = {sink.index: sink.monitor_source_name for sink in self._pulse.sink_list()}
        default_sink = self._pulse.sink_default_get().index
        recorders = {s.proplist.get(_PROCESS_ID_PROPERTY) for s in self._pulse.source_output_list()}
        sinks = [
            stream.sink
            for stream in self._pulse.sink_input_list()
            if not stream.corked
            and stream.sink in monitors
            and stream.proplist.get(_PROCESS_ID_PROPERTY) in recorders - {None}
        ]
        return monitors[sinks[-1] if sinks and default_sink not in sinks else default_sink]

    def verify_source(self) -> str:
        """Return the source's name, or raise OSError if the last block may be from another."""
        if (stream := self._find_stream()) and self._source_index is None:
            names = {source.index: source.name for source in self._pulse.source_list()}
            if (name := names.get(stream.source)) and self._source_name in ("", name):
                self._source_name, self._source_index = name, stream.source
        if self._source_name and not (stream and stream.source == self._source_index):
            raise OSError("the sound server moved it to another source")
        return self._source_name

    def _find_stream(self) -> Any:
        if self._pulse is None:
            return None
        import pulsectl

        if self._stream_index is not None:
            # After an overflow, ALSA's plugin creates a new stream.
            with suppress(pulsectl.PulseIndexError):
                return self._pulse.source_output_info(self._stream_index)
        for stream in self._pulse.source_output_list():
            if stream.proplist.get(_PROCESS_ID_PROPERTY) == str(os.getpid()):
                self._stream_index = stream.index
                return stream
        return None


def _connect_to_server() -> Any:
    """Return a connection, or None if neither sound server is running."""
    try:
        import pulsectl
    except ImportError, OSError:
        return None
    pulse = pulsectl.Pulse("streamer", connect=False)
    try:
        pulse.connect(autospawn=False)
    except pulsectl.PulseError:
        pulse.close()
        return None
    return pulse


def _append_properties(variable: str, properties: str) -> None:
    """Preserve the user's properties, which may select a source. PipeWire's braces are optional."""
    current = os.environ.get(variable, "").strip().removeprefix("{").removesuffix("}")
    os.environ[variable] = f"{current} {properties}"
