"""Selects the channels to diarize, and the speakers that are known at the start of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from streamer.audio.frames import Frame
from streamer.core.errors import StreamerError, check_speakers
from streamer.diarization.diarizer import Diarizer
from streamer.diarization.online_clustering import OnlineSpeakerClustering, SpeakerCluster
from streamer.model_store import speaker_models
from streamer.model_store.cache import ModelUnavailableError, ProgressCallback
from streamer.pipeline.config import (
    AUTO,
    ENROL_PREFIX,
    OFF,
    SPEAKER,
    Options,
    PathLike,
    parse_enrol_options,
)
from streamer.session_log.resume import ResumeState
from streamer.sources.base import Source
from streamer.sources.file import AudioFileSource
from streamer.utils.files import get_embeddings_path

if TYPE_CHECKING:
    from streamer.diarization.embedding import SpeakerModel


class DiarizationSetup(NamedTuple):
    setting: str | None = None
    """The value of `Start.voices`."""
    channels: tuple[str, ...] = ()
    diarizer: Diarizer | None = None
    model: SpeakerModel | None = None
    resources: Mapping[str, PathLike] = {}
    sample_paths: Mapping[str, str] = {}
    """The `--enrol` values, for `ResourcePaths`."""


def set_up_diarization(
    options: Options,
    source: Source,
    state: ResumeState | None,
    on_download: ProgressCallback,
    on_warning: Callable[[str], None],
) -> DiarizationSetup:
    setting, samples = str(options.voices), parse_enrol_options(options)
    if samples and setting == OFF:
        raise StreamerError("--enrol requires diarization; drop --enrol or --voices off.")
    live_state = state if source.is_live else None
    channels = _select_channels(source, live_state)
    if samples and not channels:
        on_warning("No channel carries several speakers, so --enrol has no effect.")
    is_one_speaker = setting == "1" and not (samples or options.enrolled)
    if setting == OFF or is_one_speaker or not channels:
        if state and state.diarized_channels.intersection(channels):
            raise StreamerError("That meeting was diarized; drop --voices.")
        return DiarizationSetup(None if setting == OFF or not source.mixed_channels else setting)
    try:
        path = speaker_models.locate_model(options.speaker_model, on_download)
    except ModelUnavailableError as error:
        if state and not source.is_live:
            raise
        on_warning(f"{error} Continuing without speaker diarization.")
        # A channel is diarized throughout a log, or not at all.
        if state and state.diarized_channels:
            return DiarizationSetup(setting, channels, Diarizer(None, source.speakers, {}))
        return DiarizationSetup()

    # These are slow to import, and single-speaker channels do not need them.
    from streamer.diarization.embedding import load_speaker_model
    from streamer.diarization.offline_clustering import cluster_recording

    model, speaker_count = load_speaker_model(path), None if setting == AUTO else int(setting)
    enrolled = _load_enrolled_speakers(options, samples, model)
    check_speakers([*source.speakers, *(cluster.name or "" for cluster in enrolled)])
    restored = _load_checkpoint(live_state, model, on_warning) if live_state else {}
    clusterings = {}
    for channel in channels:
        known = restored.get(channel, [])
        known += [replace(c) for c in enrolled if c.name not in [other.name for other in known]]
        if not isinstance(source, AudioFileSource):
            clusterings[channel] = OnlineSpeakerClustering(known, speaker_count)
        elif clustering := cluster_recording(
            _read_valid_frames(source), source.speakers.index(channel), model, known, speaker_count
        ):
            clusterings[channel] = clustering
    used_ids = live_state.speaker_channels if live_state else {}
    is_default = path == speaker_models.get_cache_path()
    return DiarizationSetup(
        setting,
        tuple(clusterings),
        Diarizer(model, source.speakers, clusterings, used_ids) if clusterings else None,
        model,
        {SPEAKER: speaker_models.DEFAULT_MODEL if is_default else path},
        {
            f"{ENROL_PREFIX}{i}": f"{name}={file.resolve()}"
            for i, (name, file) in enumerate(samples)
        },
    )


def _read_valid_frames(source: AudioFileSource) -> Iterator[Frame]:
    """Stop at a read error, which the replay itself reports."""
    with suppress(StreamerError):
        yield from source.recording.read_frames()


def _select_channels(source: Source, live_state: ResumeState | None) -> tuple[str, ...]:
    """A channel that a resumed live meeting already had keeps its setting."""
    if not live_state:
        return tuple(source.mixed_channels)
    new_channels = set(source.mixed_channels) - live_state.channels
    return tuple(c for c in source.speakers if c in live_state.diarized_channels | new_channels)


def _load_enrolled_speakers(
    options: Options, samples: list[tuple[str, Path]], model: SpeakerModel
) -> list[SpeakerCluster]:
    from streamer.audio.recording import Recording
    from streamer.diarization.offline_clustering import enrol_speaker
    from streamer.diarization.storage import read_clusters

    stored = read_clusters(Path(options.enrolled), model) if options.enrolled else {}
    clusters = {cluster.name: cluster for group in stored.values() for cluster in group}
    for name, file in samples:
        if not (cluster := enrol_speaker(name, Recording([file], [name]).read_frames(), model)):
            raise StreamerError(
                f"{file} has too little speech to enrol {name}; give a whole sentence."
            )
        if name in clusters:
            cluster.centroid = cluster.centroid.merge(clusters[name].centroid)
        clusters[name] = cluster
    return list(clusters.values())


def _load_checkpoint(
    state: ResumeState, model: SpeakerModel, on_warning: Callable[[str], None]
) -> dict[str, list[SpeakerCluster]]:
    from streamer.diarization.storage import read_clusters

    if (path := get_embeddings_path(state.log.path)).exists():
        return read_clusters(path, model)
    if state.speaker_channels:
        on_warning(f"{path} is missing, so the speakers get new numbers.")
    return {}
