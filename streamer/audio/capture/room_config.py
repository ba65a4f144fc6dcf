"""Maps speakers to input devices and channels, from `--speaker` options or a room file."""

import sys
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import tomli_w
from msgspec.structs import replace

from streamer.audio.capture.devices import (
    PLAYBACK,
    SOUND_SERVER,
    Device,
    find_device,
    get_default_device,
)
from streamer.audio.capture.synchronizer import SpeakerInput
from streamer.core.errors import StreamerError, check_speakers
from streamer.core.text import CALL_CHANNEL, ME_CHANNEL, ROOM_CHANNEL
from streamer.utils.files import read_whole_text, write_output

_ALSA_ALIASES = ("default", "sysdefault", "pulse", "pipewire")


class _DefaultInput(SpeakerInput):
    """The default microphone, when the user has assigned no speaker to it."""


class RoomEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    device: str
    channel: Annotated[int, msgspec.Meta(ge=1)] = 1
    port: str | None = None
    host: str | None = None


class _RoomFile(msgspec.Struct, forbid_unknown_fields=True):
    speaker: Annotated[list[RoomEntry], msgspec.Meta(min_length=1)]


def read_room(path: Path) -> list[RoomEntry]:
    try:
        room = msgspec.convert(tomllib.loads(read_whole_text(path)), _RoomFile, strict=False)
    except (ValueError, RecursionError) as error:
        raise StreamerError(
            f"{path} is not a room file ({error}); correct it, or run `streamer setup` again."
        ) from error
    names = check_speakers([unicodedata.normalize("NFC", e.name.strip()) for e in room.speaker])
    return [replace(entry, name=name) for entry, name in zip(room.speaker, names, strict=True)]


def write_room(path: Path, inputs: Sequence[SpeakerInput]) -> None:
    entries = [RoomEntry(name, d.model, channel, d.port, d.host) for name, d, channel in inputs]
    tables = (f"[[speaker]]\n{tomli_w.dumps(msgspec.to_builtins(entry))}" for entry in entries)
    write_output(path, "\n".join(tables).encode(), force=True)


def find_candidate_inputs(
    entry: RoomEntry, room: Sequence[RoomEntry], devices: list[Device]
) -> list[SpeakerInput]:
    """Return the inputs that match `entry`. Channel detection must choose among several."""
    matches = [
        d
        for d in devices
        if entry.device in (d.model, d.name, d.port) and entry.host in (None, d.host)
    ]
    if not matches:
        raise StreamerError(
            f"{entry.name}'s microphone {entry.device!r} was not found; plug it in, "
            "or run `streamer setup` again."
        )
    if port_matches := [device for device in matches if entry.port and device.port == entry.port]:
        matches = port_matches
    elif len(matches) == 1 and len({e.port for e in room if e.device == entry.device}) > 1:
        raise StreamerError(
            f"{entry.name}'s {entry.device!r} is not in its port, and the connected one may be "
            "another speaker's; reconnect it, or run `streamer setup` again."
        )
    elif len(matches) < (count := sum(replace(e, name=entry.name) == entry for e in room)):
        raise StreamerError(
            f"{count} speakers each have a {entry.device!r}, but only {len(matches)} can be found; "
            "plug them all in, or run `streamer setup` again."
        )
    return [_create_input(entry.name, device, entry.channel) for device in matches]


def filter_physical_devices(devices: list[Device]) -> list[Device]:
    """Return each microphone once, without monitors and aliases."""
    server_devices = [device for device in devices if device.host == SOUND_SERVER]
    direct = [device for device in devices if device not in server_devices]
    server_microphones = [device for device in server_devices if not device.is_monitor]
    physical = [device for device in direct if device.port] or [
        device for device in direct if device.host == direct[0].host and not _is_alias(device)
    ]
    if physical:
        return physical + [d for d in server_microphones if d.port and d.port.startswith("bluez")]
    # With a sound server, an alias refers to one of its sources, which could be a monitor.
    return server_microphones if server_devices else direct[:1]


def parse_speaker_options(options: Sequence[str], devices: list[Device]) -> list[SpeakerInput]:
    """Parse `NAME=DEVICE[:CHANNEL]` values. With none, return the default microphone."""
    if not options:
        return [_DefaultInput(ROOM_CHANNEL, get_default_device(devices))]
    return check_speaker_inputs([_parse_speaker_option(option, devices) for option in options])


def add_call_input(inputs: Sequence[SpeakerInput], devices: list[Device]) -> list[SpeakerInput]:
    """Add the far end of a call, unless `inputs` already has a device for it."""
    near_end = [
        SpeakerInput(ME_CHANNEL, item.device) if isinstance(item, _DefaultInput) else item
        for item in inputs
        if item.name != CALL_CHANNEL
    ]
    far_end = [item for item in inputs if item.name == CALL_CHANNEL] or [
        SpeakerInput(CALL_CHANNEL, _find_loopback_device(devices))
    ]
    near_end = near_end or [SpeakerInput(ME_CHANNEL, get_default_device(devices))]
    return check_speaker_inputs(near_end + far_end)


def check_speaker_inputs(inputs: list[SpeakerInput]) -> list[SpeakerInput]:
    """Return `inputs`, or raise if two speakers share a channel."""
    speakers: dict[tuple[Device, int], str] = {}
    for name, device, channel in inputs:
        if (other := speakers.setdefault((device, channel), name)) != name:
            raise StreamerError(
                f"{other} and {name} are both on channel {channel} of {device.name!r}; "
                "give each a separate microphone or channel."
            )
    return inputs


def _is_alias(device: Device) -> bool:
    # Windows localizes its sound mapper's name, but not the suffix that PortAudio appends.
    is_mapper = device.host == "MME" and device.name.endswith(" - Input")
    return is_mapper or device.name in _ALSA_ALIASES


def _find_loopback_device(devices: list[Device]) -> Device:
    if sys.platform == "win32" or any(device.is_monitor for device in devices):
        return PLAYBACK
    if sys.platform != "darwin":
        raise StreamerError(
            "Found no PulseAudio or PipeWire output to capture; start one of them, or name "
            f"a loopback device with --speaker {CALL_CHANNEL}=DEVICE."
        )
    if device := find_device("BlackHole", devices):
        return device
    raise StreamerError(
        "macOS needs a loopback driver to capture a call; install BlackHole, and play the call "
        "through a Multi-Output Device that includes it."
    )


def _parse_speaker_option(option: str, devices: list[Device]) -> SpeakerInput:
    name, _, query = option.rpartition("=")
    if not name or not query:
        raise StreamerError(f"Invalid --speaker value {option!r}: expected NAME=DEVICE[:CHANNEL].")
    # A device's name may itself end in a colon and a number, so the whole query is tried first.
    if device := find_device(query, devices):
        return SpeakerInput(name, device)
    device_query, _, channel = query.rpartition(":")
    if device_query and channel.isdecimal() and (device := find_device(device_query, devices)):
        return _create_input(name, device, int(channel))
    raise StreamerError(f"No input device matches {query!r}; `streamer devices` lists them.")


def _create_input(name: str, device: Device, channel: int) -> SpeakerInput:
    if not 1 <= channel <= device.channels:
        raise StreamerError(
            f"{device.name!r} has no channel {channel}; its channels are 1 to {device.channels}."
        )
    return SpeakerInput(name, device, channel)
