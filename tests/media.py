"""Encodes test tracks in any audio format, and decodes them again."""

import av
import numpy as np
import soxr

from streamer.audio.recording import Recording

SAMPLE_RATE = 16_000


def encode_audio(path, tracks, codec, rate=48_000, sample_format=None, frame_samples=4096):
    return encode_streams(path, [tracks], codec, rate, sample_format, frame_samples)


def encode_streams(
    path,
    streams,
    codec,
    rate=48_000,
    sample_format=None,
    frame_samples=4096,
    unsent_s=(0, 0),
    muxer_options=None,
):
    """Packets between the two times of `unsent_s` are left out."""
    with av.open(str(path), "w", options=muxer_options) as container:
        layouts = [{1: "mono", 2: "stereo"}[len(tracks)] for tracks in streams]
        outputs = [container.add_stream(codec, rate, layout=layout) for layout in layouts]
        for stream in outputs:
            if codec == "wmav2":  # This encoder has no default bit rate.
                stream.codec_context.bit_rate = 64_000
            stream.codec_context.format = sample_format or stream.codec_context.format
        for tracks, layout, stream in zip(streams, layouts, outputs, strict=True):
            samples = soxr.resample(tracks.T, SAMPLE_RATE, rate).astype(np.float32)
            for first in range(0, len(samples), frame_samples):
                frame = av.AudioFrame.from_ndarray(
                    samples[first : first + frame_samples].reshape(1, -1), "flt", layout
                )
                frame.sample_rate, frame.pts = rate, first
                for packet in stream.encode(frame):
                    if not unsent_s[0] < packet.pts * packet.time_base < unsent_s[1]:
                        container.mux(packet)
            container.mux(stream.encode(None))
    return path


def create_zoom_directory(directory, ana, ben, mix=None):
    (track_directory := directory / "Audio Record").mkdir(parents=True)
    encode_audio(
        directory / "audio1480071322.m4a", ana + ben if mix is None else mix, "aac", 32_000
    )
    encode_audio(track_directory / "audioAnaSilva11480071322.m4a", ana, "aac", 32_000)
    encode_audio(track_directory / "audioBenOkoro21480071322.m4a", ben, "aac", 32_000)
    (directory / "chat.txt").write_text("hello")
    return directory


def read_recording(recording):
    frames = list(recording.read_frames())
    gaps = [each for frame in frames for each in frame.gaps]
    return recording.speakers, np.concatenate([frame.samples for frame in frames], 1), gaps


def read_files(*paths):
    """Return the speakers, their samples and the gaps."""
    return read_recording(Recording(paths))


def measure_lag_s(observed, reference):
    """Return the delay of `observed` in seconds, after asserting that it matches `reference`."""
    observed, size = observed[: len(reference)], 2 * len(reference)
    products = np.fft.irfft(np.fft.rfft(observed, size) * np.fft.rfft(reference, size).conj())
    assert products.max() > 0.8 * np.linalg.norm(observed) * np.linalg.norm(reference) > 0
    return (np.roll(products, len(reference)).argmax() - len(reference)) / SAMPLE_RATE
