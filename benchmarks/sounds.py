"""Synthetic non-speech sounds of a meeting room. Each generator takes a NumPy `rng`."""

import numpy as np

from streamer.core.types import SAMPLE_RATE


def create_time_axis(duration_s):
    return np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE


def apply_resonances(samples, peaks_hz, width_hz):
    hz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    response = sum(1 / (1 + ((hz - peak) / width_hz) ** 2) for peak in peaks_hz)
    shaped = np.fft.irfft(np.fft.rfft(samples) * response, len(samples))
    return shaped / shaped.std()


def generate_tone(hz, t, harmonics):
    phase = 2 * np.pi * np.cumsum(np.broadcast_to(hz, t.shape)) / SAMPLE_RATE
    return sum(np.sin(n * phase) / n for n in range(1, harmonics + 1))


def generate_hiss(rng):
    return rng.standard_normal(len(create_time_axis(rng.uniform(0.5, 4))))


def generate_breath(rng):
    t = create_time_axis(rng.uniform(0.4, 1.2))
    return apply_resonances(rng.standard_normal(len(t)), (600, 1500, 2600), 400) * np.hanning(
        len(t)
    )


def generate_cough(rng):
    def generate_burst():
        t = create_time_axis(rng.uniform(0.25, 0.45))
        harmonics = generate_tone(rng.uniform(150, 300) * (1 - t), t, 20) * rng.uniform(0, 0.8)
        peaks = np.array([500, 1400, 2500]) * rng.uniform(0.85, 1.2)
        return apply_resonances(rng.standard_normal(len(t)) + harmonics, peaks, 250) * np.exp(
            -t / 0.08
        )

    return np.concatenate([generate_burst() for _ in range(rng.integers(1, 4))])


def generate_laugh(rng):
    t = create_time_axis(rng.uniform(0.9, 2))
    pulses = np.sin(np.pi * rng.uniform(4, 5.5) * t) ** 4
    harmonics = generate_tone(rng.uniform(180, 330) * (1 - 0.12 * t + 0.1 * pulses), t, 18) * pulses
    peaks = np.array([750, 1250, 2600]) * rng.uniform(0.85, 1.2)
    return apply_resonances(harmonics + 0.15 * rng.standard_normal(len(t)), peaks, 110) * np.exp(
        -t / 1.5
    )


def generate_typing(rng):
    def generate_key():
        t = create_time_axis(rng.uniform(0.08, 0.3))
        click = apply_resonances(rng.standard_normal(len(t)), [rng.uniform(1500, 4000)], 900)
        return click * np.exp(-t / 0.008)

    return np.concatenate([generate_key() for _ in range(rng.integers(3, 20))])


def generate_thump(rng):
    t = create_time_axis(0.6)
    return apply_resonances(rng.standard_normal(len(t)), rng.uniform(80, 500, 2), 60) * np.exp(
        -t / 0.07
    )


def generate_ring(rng):
    t, hz = create_time_axis(rng.uniform(0.3, 2)), rng.uniform(350, 900)
    return generate_tone(hz * (1 + 0.25 * (np.sin(2 * np.pi * rng.uniform(0, 12) * t) > 0)), t, 3)


def generate_music(rng):
    t, root = create_time_axis(rng.uniform(0.25, 0.5)), rng.uniform(130, 260)

    def generate_beat():
        melody = root * 2 ** (1 + rng.choice([0, 2, 4, 7, 9]) / 12)
        chord = sum(generate_tone(root * ratio, t, 4) for ratio in (1, 1.25, 1.5)) / 3
        drum = rng.standard_normal(len(t)) * np.exp(-t / 0.02)
        return (generate_tone(melody, t, 6) + chord) * np.exp(-t / 0.4) + drum

    return np.concatenate([generate_beat() for _ in range(rng.integers(6, 24))])


SOUNDS = (
    generate_hiss,
    generate_breath,
    generate_cough,
    generate_laugh,
    generate_typing,
    generate_thump,
    generate_ring,
    generate_music,
)


def generate_clips(sound, count, seed):
    rng = np.random.default_rng(seed)
    clips = [sound(rng) for _ in range(count)]
    return [clip * rng.uniform(0.05, 0.5) / np.abs(clip).max() for clip in clips]


def concatenate_with_noise_floor(clips):
    """Concatenate `clips`, with two seconds of faint noise around each."""
    gap = np.zeros(2 * SAMPLE_RATE)
    track = np.concatenate([gap, *(part for clip in clips for part in (clip, gap))])
    return (track + np.random.default_rng(0).normal(0, 1e-4, len(track))).astype(np.float32)
