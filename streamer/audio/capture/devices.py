"""Lists input devices, and identifies one after it has been unplugged or renumbered."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from streamer.audio.capture.pulse import list_server_sources
from streamer.core.errors import StreamerError

SOUND_SERVER = "sound server"
"""The `host` of a PulseAudio or PipeWire source. Its `port` is its name at the server."""
_ALSA_CARD_SUFFIX = re.compile(r" \(hw:(\d+),(\d+)\)$")
_SOUND_CARD_DIRECTORY = Path("/sys/class/sound")


class Device(NamedTuple):
    number: int
    name: str
    host: str
    channels: int
    rate: int
    port: str | None = None
    """The physical port, if the system reports it. Identical headsets differ only in this."""
    ambiguous_numbers: tuple[int, ...] = ()
    """If other devices have the same model, host and port, the numbers of them all."""
    is_monitor: bool = False
    """Whether it carries the computer's playback."""

    @property
    def model(self) -> str:
        """The name without ALSA's card number, which is not stable."""
        return _ALSA_CARD_SUFFIX.sub("", self.name)

    @property
    def is_sound_card(self) -> bool:
        """Whether this is an ALSA hardware device, whose name includes its card number."""
        return self.name != self.model

    def is_identical_to(self, other: Device) -> bool:
        return (self.model, self.host) == (other.model, other.host)


PLAYBACK = Device(-1, "what the computer plays", "", 1, 48_000, is_monitor=True)
"""A pseudo-device for the monitor of whichever output is in use."""


def import_portaudio() -> Any:
    try:
        import sounddevice  # Importing it initializes PortAudio, which only live input needs.
    except OSError as error:
        raise StreamerError(
            "PortAudio is not installed; on Debian or Ubuntu run `apt install libportaudio2`."
        ) from error
    return sounddevice


def list_input_devices() -> list[Device]:
    """Return PortAudio's devices, then the sound server's, which add monitors and Bluetooth."""
    return list_portaudio_devices() + [
        Device(
            number,
            source.description,
            SOUND_SERVER,
            source.channel_count,
            48_000,  # The server resamples.
            source.name,
            is_monitor=bool(source.monitor_of_sink_name),
        )
        for number, source in enumerate(
            list_server_sources(), len(import_portaudio().query_devices())
        )
    ]


def list_portaudio_devices() -> list[Device]:
    sounddevice = import_portaudio()
    hosts = sounddevice.query_hostapis()
    devices = [
        Device(
            number,
            entry["name"],
            hosts[entry["hostapi"]]["name"],
            entry["max_input_channels"],
            round(entry["default_samplerate"]),
            _read_port(entry["name"]),
        )
        for number, entry in enumerate(sounddevice.query_devices())
        if entry["max_input_channels"]
    ]
    for index, device in enumerate(devices):
        if len(matches := _filter_indistinguishable(device, devices)) > 1:
            devices[index] = device._replace(ambiguous_numbers=tuple(d.number for d in matches))
    return devices


def get_default_device(devices: list[Device]) -> Device:
    number = import_portaudio().default.device[0]
    if device := next((device for device in devices if device.number == number), None):
        return device
    raise StreamerError("There is no default microphone; plug one in, or see `streamer devices`.")


def find_device(query: str, devices: list[Device]) -> Device | None:
    """Find a device by its number, its name, or an unambiguous substring of its name."""
    if query.isdecimal():
        return next((device for device in devices if device.number == int(query)), None)
    matches = [device for device in devices if query.lower() in device.name.lower()]
    # The sound server lists each card again, and a monitor whose name includes the card's.
    matches = [d for d in matches if _rank_device(d) == min(map(_rank_device, matches))]
    matches = [device for device in matches if query == device.name] or matches
    matches = [d for d in devices if (d.host, d.port) == (SOUND_SERVER, query)] or matches
    matches = _select_one_host(matches)
    if len(matches) > 1:
        numbers = ", ".join(str(device.number) for device in matches)
        raise StreamerError(f"{query!r} could be device {numbers}; give its number instead.")
    return matches[0] if matches else None


def find_same_device(target: Device, devices: list[Device], is_first_open: bool) -> Device | None:
    """Return the physical device that `target` was, and never another of the same model."""
    matches = _filter_indistinguishable(target, devices)
    if target.ambiguous_numbers:
        # Only its number identifies it, and unplugging any device may change the numbers.
        if not is_first_open:
            return None
        matches = [
            d for d in matches if (d.name == target.name if target.is_sound_card else d == target)
        ]
    return matches[0] if len(matches) == 1 else None


def _filter_indistinguishable(device: Device, devices: list[Device]) -> list[Device]:
    return [d for d in devices if d.is_identical_to(device) and d.port == device.port]


def _read_port(device_name: str) -> str | None:
    match = _ALSA_CARD_SUFFIX.search(device_name)
    if match and (link := _SOUND_CARD_DIRECTORY / f"card{match[1]}/device").exists():
        return f"{link.resolve().name}/{match[2]}"
    return None


def _rank_device(device: Device) -> int:
    """Return 0 for a PortAudio device, 1 for a sound server's source, and 2 for its monitor."""
    return (device.host == SOUND_SERVER) + device.is_monitor


def _select_one_host(devices: list[Device]) -> list[Device]:
    """Return the devices of the first host API with the most. Windows lists each under all."""
    # MME truncates long names, so it may match too few. WDM-KS lists each pin, so too many.
    devices = [device for device in devices if device.host != "Windows WDM-KS"] or devices
    return max(([d for d in devices if d.host == one.host] for one in devices), key=len, default=[])
