"""The `devices` and `setup` commands, and the interactive matching of speakers to microphones."""

import threading
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import combinations, islice
from pathlib import Path

import numpy as np

from streamer.audio.capture.channel_detection import (
    ChannelDetection,
    detect_channel,
    detect_live_channel,
)
from streamer.audio.capture.devices import (
    SOUND_SERVER,
    Device,
    import_portaudio,
    list_input_devices,
)
from streamer.audio.capture.room_config import (
    check_speaker_inputs,
    filter_physical_devices,
    find_candidate_inputs,
    parse_speaker_options,
    read_room,
    write_room,
)
from streamer.audio.capture.synchronizer import DeviceSynchronizer, SpeakerInput
from streamer.audio.frames import Frame
from streamer.cli.console import show_download_progress
from streamer.cli.main import print_message
from streamer.core.errors import MAX_SPEAKERS, StreamerError, check_speakers
from streamer.core.text import ROOM_CHANNEL, escape_control_characters
from streamer.model_store import speaker_models
from streamer.model_store.cache import ModelUnavailableError
from streamer.utils.files import get_embeddings_path

_MAX_EXTRA_CHUNKS, _END_SILENCE_CHUNKS = 60, 10
_SILENCE_LEVEL_RATIO = 0.15
_SAME_MICROPHONE_LEVEL_RATIO = 0.5
"""One microphone may appear as several channels, which all have about the same level."""


def run_devices(arguments: Namespace) -> None:
    devices, default_number = list_input_devices(), import_portaudio().default.device[0]
    if not devices:
        print_message("There are no microphones; plug one in.")
    for device in devices:
        details = [f"{device.channels} channels", f"{device.rate} Hz", device.host]
        if device.port:
            details.append(f"{'source' if device.host == SOUND_SERVER else 'port'} {device.port}")
        details += ["monitor"] * device.is_monitor + ["default"] * (device.number == default_number)
        _print_line(f"{device.number:3}  {device.name}  ({', '.join(details)})")


def run_setup(arguments: Namespace) -> None:
    devices, room_path = list_input_devices(), arguments.room
    selected = [parse_speaker_options([f"any={q}"], devices)[0].device for q in arguments.device]
    channels = _list_channels(list(dict.fromkeys(selected)) or filter_physical_devices(devices))
    for device in devices:
        if device.is_monitor and not selected:
            print_message(f"Not listening to {device.name!r}; --device {device.number} would.")
    if not channels:
        raise StreamerError("There are no microphones; plug them in, and run this again.")
    if room_path.exists() and _read_line(f"Replace {room_path}? [y/N] ").lower() not in (
        "y",
        "yes",
    ):
        raise StreamerError(f"{room_path} was left as it is; give another file with --room.")
    with _open_channels(channels) as synchronizer:
        assigned, samples = _assign_speakers(synchronizer, channels)
    if not assigned:
        raise StreamerError("No speaker was set up, so nothing was saved; run this again.")
    is_shared = len(samples) > 1
    write_room(room_path, [assigned[0]._replace(name=ROOM_CHANNEL)] if is_shared else assigned)
    get_embeddings_path(room_path).unlink(missing_ok=True)
    if is_shared:
        try:
            _enrol_speakers(get_embeddings_path(room_path), samples, arguments.speaker_model)
        except ModelUnavailableError as error:
            print_message(f"{error} No speaker was enrolled.")
    _print_line(f"Saved. Start the meeting with: streamer live --room {room_path}")


def resolve_speaker_inputs(
    room_path: Path | None, speaker_options: Sequence[str]
) -> list[SpeakerInput]:
    """Return the inputs of `--room` or `--speaker`.

    A speaker whose headset may have been swapped with an identical one is asked to speak.
    """
    if not room_path:
        return parse_speaker_options(speaker_options, list_input_devices())
    entries, devices = read_room(room_path), list_input_devices()
    candidates = {entry.name: find_candidate_inputs(entry, entries, devices) for entry in entries}
    assigned = {name: inputs[0] for name, inputs in candidates.items() if len(inputs) == 1}
    for name, inputs in candidates.items():
        if name not in assigned:
            print_message(
                f"{name}'s headset is one of several identical devices. {name}, say a sentence or "
                "two now."
            )
            with _open_channels(inputs) as synchronizer:
                detection = detect_live_channel(synchronizer, inputs)
            if error := _find_detection_error(detection, assigned.values()):
                raise StreamerError(f"Could not find {name}'s headset. {error}")
            assigned[name] = detection.speaker_inputs[0]
    speaker_inputs = check_speaker_inputs([assigned[name] for name in candidates])
    for name, device in ((each.name, each.device) for each in speaker_inputs):
        has_identical = any(device.is_identical_to(other) and other != device for other in devices)
        if has_identical and device.port and not device.is_monitor:
            print_message(f"{name} is whoever wears the {device.model} in port {device.port}.")
        if device.ambiguous_numbers:
            print_message(
                f"{name}'s headset cannot be told from another, so it will not reconnect "
                "automatically if it is unplugged."
            )
    return speaker_inputs


def _assign_speakers(
    synchronizer: DeviceSynchronizer, channels: Sequence[SpeakerInput]
) -> tuple[list[SpeakerInput], dict[str, list[Frame]]]:
    """Prompt for each speaker. Return their inputs, and their audio if they share a microphone."""
    assigned, samples = list[SpeakerInput](), dict[str, list[Frame]]()
    while name := _read_line(f"Name of person {len(assigned) + 1} (Enter when everyone is in): "):
        try:
            check_speakers([*(each.name for each in assigned), name])
        except StreamerError as error:
            _print_line(f"  {error}")
            continue
        _print_line(f"  {name}, say a sentence or two while the others keep quiet.")
        detection, sample = record_sample(synchronizer, channels)
        is_shared = bool(sample) and len(samples) == len(assigned)
        if len(samples) > 1 and detection.speaker_inputs and not is_shared:
            _print_line("  That did not come from the microphone that the others share. Try again.")
        elif message := _find_detection_error(detection, [] if is_shared else assigned):
            _print_line(f"  {message} Try again.")
        else:
            if is_shared:
                samples[name] = sample
            assigned.append(detection.speaker_inputs[0]._replace(name=name))
            _print_line(f"  Found: {_format_input(assigned[-1])}.")
            if detection.is_clipping:
                _print_line("  Warning: this microphone clips: turn its gain down.")
            elif detection.is_quiet:
                _print_line("  Warning: this microphone is very quiet: turn its gain up.")
    return assigned, samples


def record_sample(
    synchronizer: DeviceSynchronizer, channels: Sequence[SpeakerInput]
) -> tuple[ChannelDetection, list[Frame]]:
    """Detect the active channel. If `channels` are one microphone, also return the utterance."""
    recorded: list[Frame] = []

    def record_frames(frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            recorded.append(frame)
            yield frame

    with closing(synchronizer.read_frames(threading.Event())) as frames:
        detection = detect_channel(record_frames(frames), channels)
        if not detection.speaker_inputs or len({channel.device for channel in channels}) > 1:
            return detection, []
        levels = np.percentile([frame.samples.std(1) for frame in recorded], 95, 0)
        if levels.min() < _SAME_MICROPHONE_LEVEL_RATIO * levels.max():
            return detection, []
        for _ in islice(record_frames(frames), _MAX_EXTRA_CHUNKS):
            recent_level = max(frame.samples[0].std() for frame in recorded[-_END_SILENCE_CHUNKS:])
            if recent_level < _SILENCE_LEVEL_RATIO * levels[0]:
                break
    return detection, recorded


def _enrol_speakers(path: Path, samples: Mapping[str, list[Frame]], model_name: str | None) -> None:
    """Write an embedding of each speaker's sample to `path`."""
    # These are slow to import, and only a shared microphone needs them.
    from streamer.diarization.embedding import load_speaker_model
    from streamer.diarization.offline_clustering import enrol_speaker
    from streamer.diarization.online_clustering import SAME_SPEAKER_SIMILARITY
    from streamer.diarization.storage import write_clusters
    from streamer.pipeline.config import Options, resolve_options

    options, clusters = resolve_options(Options(speaker_model=model_name)), []
    with show_download_progress() as on_download:
        model = load_speaker_model(speaker_models.locate_model(options.speaker_model, on_download))
    for name, frames in samples.items():
        if cluster := enrol_speaker(name, frames, model):
            clusters.append(cluster)
        else:
            print_message(f"{name}'s sample is too short to enrol, so they will get a number.")
    for first, second in combinations(clusters, 2):
        if first.centroid.compute_similarity(second.centroid) > SAME_SPEAKER_SIMILARITY:
            print_message(f"{first.name} and {second.name} sound alike, and may be confused.")
    write_clusters(path, model, {ROOM_CHANNEL: clusters})
    print_message(f"The voice prints are in {path}; delete that file to remove them.")


def _find_detection_error(
    detection: ChannelDetection, assigned: Collection[SpeakerInput]
) -> str | None:
    """Return a message unless `detection` found exactly one channel that is not in `assigned`."""
    if not detection.speaker_inputs:
        muted = ", ".join(dict.fromkeys(each.device.name for each in detection.muted))
        detail = f" No signal at all on: {muted}." if muted else ""
        return f"No speech was detected. Is the microphone muted?{detail}"
    if len(detection.speaker_inputs) > 1:
        channels = "; ".join(map(_format_input, detection.speaker_inputs))
        return (
            f"The speech was equally loud on {channels}. "
            "Speak alone, close to the microphone, or use --device."
        )
    owner = next((each for each in assigned if each[1:] == detection.speaker_inputs[0][1:]), None)
    return owner and f"That was {owner.name}'s microphone. Is yours muted?"


def _list_channels(devices: Sequence[Device]) -> list[SpeakerInput]:
    return [
        SpeakerInput("", device, index + 1)
        for device in devices
        # A sound server's virtual device reports 32 channels or more, and has two.
        for index in range(device.channels if device.port or device.channels < 32 else 2)
    ][:MAX_SPEAKERS]


@contextmanager
def _open_channels(channels: Sequence[SpeakerInput]) -> Iterator[DeviceSynchronizer]:
    numbered = [channel._replace(name=str(index)) for index, channel in enumerate(channels)]
    with closing(DeviceSynchronizer(numbered)) as synchronizer:
        for error in synchronizer.get_open_errors():
            print_message(str(error))
        yield synchronizer


def _format_input(speaker_input: SpeakerInput) -> str:
    return f"{speaker_input.device.name}, channel {speaker_input.channel}"


def _print_line(text: str) -> None:
    print(escape_control_characters(text), flush=True)


def _read_line(prompt: str) -> str:
    try:
        return input(escape_control_characters(prompt)).strip()
    except EOFError:
        return ""
