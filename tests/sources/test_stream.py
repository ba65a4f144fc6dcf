"""Pipes and URLs. The audio is the synthetic demo, and each test starts its own server."""

import os
import signal
import socket
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import streamer
from streamer.audio.streams import open_pipe, open_url
from streamer.evaluation.benchmark import write_wav
from tests.conftest import require_programs
from tests.fixtures import parse_events, read_log, run_streamer, start_streamer, wait_until
from tests.media import SAMPLE_RATE, encode_audio, encode_streams, measure_lag_s
from tests.terminal import Terminal

pytestmark = pytest.mark.usefixtures("vosk")


@pytest.fixture
def speech(demo_tracks):
    return demo_tracks[:1, : 10 * 16_000]


@pytest.fixture
def wav(speech, tmp_path):
    return Path(write_wav(tmp_path / "room.wav", speech))


def get_acts(result):
    return [act | {"meeting": "", "run": ""} for act in parse_events(result.stdout, "act")]


def replay_from_pipe(path, **options):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        return run_streamer("replay", "-", stdin=cat.stdout, **options)


@contextmanager
def serve_http(respond, certificate=None, sends_headers=False):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not sends_headers:
                self.send_response(200)
                self.end_headers()
            with suppress(OSError):
                respond(self)

        def log_message(self, *_):
            """An in-process run shares stderr with this server."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https://localhost' if certificate else 'http://127.0.0.1'}:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("room.wav", "pcm_s16le", 44_100), ("room.ogg", "libopus", 48_000)]
)
@pytest.mark.slow
def test_pipe_gives_same_acts_as_file(speech, tmp_path, name, codec, rate):
    path = encode_audio(tmp_path / name, speech, codec, rate)
    assert get_acts(replay_from_pipe(path)) == get_acts(run_streamer("replay", path)) != []


@pytest.mark.parametrize(("rows", "speakers"), [([0, 0], ["room"]), ([0, 1], ["room-1", "room-2"])])
@pytest.mark.slow
def test_stereo_pipe_is_one_mix_or_two_speakers(demo_tracks, tmp_path, rows, speakers):
    result = replay_from_pipe(write_wav(tmp_path / "a.wav", demo_tracks[rows, : 8 * 16_000]))
    assert parse_events(result.stdout, "start")[0]["speakers"] == speakers
    assert "okay" in get_acts(result)[0]["text"]


@pytest.mark.slow
def test_fifo_gives_acts_incrementally_and_sigint_ends_meeting(wav, tmp_path):
    os.mkfifo(fifo := tmp_path / "sound")
    with start_streamer("replay", fifo) as process, fifo.open("wb", buffering=0) as writer:
        writer.write(wav.read_bytes()[: 6 * 32_000])
        head = process.stdout.readline() + process.stdout.readline()
        process.send_signal(signal.SIGINT)
        events = parse_events(head + process.stdout.read())
        assert process.wait(60) == 0
    assert [events[1]["type"], events[-1]["type"]] == ["act", "end"]


@pytest.mark.slow
def test_sigint_interrupts_wait_for_sender(tmp_path):
    os.mkfifo(fifo := tmp_path / "sound")
    with start_streamer("replay", fifo) as process, fifo.open("wb"):
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 130)


@pytest.mark.slow
def test_q_key_ends_meeting_from_stdin(wav, tmp_path):
    log = tmp_path / "log.jsonl"
    with (
        Terminal() as terminal,
        start_streamer(
            "replay", "-", "--log", log, **terminal.popen_options | {"stdin": -1}
        ) as process,
    ):
        process.stdin.buffer.write(wav.read_bytes()[: 6 * 32_000])
        wait_until(lambda: read_log(log, "act"))
        terminal.send_keys("q")
        assert process.wait(60) == 0
    assert read_log(log, "end")


def test_stop_ends_meeting_from_stalled_url(wav):
    is_finished = threading.Event()

    def respond(request):
        request.wfile.write(wav.read_bytes()[: 6 * 32_000])
        is_finished.wait(60)

    with serve_http(respond) as base_url, streamer.replay(f"{base_url}/live") as session:
        for event in session:
            if isinstance(event, streamer.Act):
                session.stop()
        is_finished.set()
    assert isinstance(event, streamer.End)


@pytest.mark.slow
def test_connection_reset_leaves_log_unfinished_and_hides_credentials(wav, tmp_path):
    log = tmp_path / "log.jsonl"

    def respond(request):
        request.wfile.write(wav.read_bytes()[: 6 * 32_000])
        wait_until(lambda: read_log(log, "act"))
        request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(request.connection.detach())

    with serve_http(respond) as base_url:
        url = f"{base_url}/live?key=hunter2".replace("//", "//me:hunter2@")
        result = run_streamer("replay", url, "--log", log, status=1)
    assert "broke off" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout + log.read_text()
    assert not read_log(log, "end")


@pytest.mark.slow
def test_https_certificate_is_verified(wav, certificates):
    pem = certificates[0]
    with serve_http(lambda request: request.wfile.write(wav.read_bytes()), pem) as base_url:
        assert "Could not read" in run_streamer("replay", base_url, status=1).stderr
        assert get_acts(
            run_streamer("replay", base_url, env=os.environ | {"SSL_CERT_FILE": str(pem)})
        )


@pytest.mark.slow
def test_remote_playlist_opens_no_file_and_local_playlist_no_url(speech, tmp_path):
    def format_playlist(entry):
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\n{entry}\n#EXT-X-ENDLIST\n".encode()

    local_path, requested_paths = encode_audio(tmp_path / "a.ts", speech, "aac"), []

    def respond(request):
        requested_paths.append(request.path)
        bodies = {"/a.ts": local_path.read_bytes(), "/own.m3u8": format_playlist("a.ts")}
        request.wfile.write(bodies.get(request.path) or format_playlist(local_path.as_uri()))

    with serve_http(respond) as base_url:
        (tmp_path / "list.m3u8").write_bytes(format_playlist(f"{base_url}/a.ts"))
        run_streamer("replay", tmp_path / "list.m3u8", status=1)
        replay_from_pipe(tmp_path / "list.m3u8", status=1)
        assert not requested_paths
        assert not run_streamer("replay", f"{base_url}/local.m3u8", status=1).stdout
        assert get_acts(run_streamer("replay", f"{base_url}/own.m3u8"))


@pytest.mark.slow
def test_non_audio_pipe_and_extra_inputs_are_refused(ctm):
    assert "Could not read standard input" in replay_from_pipe(ctm, status=1).stderr
    assert "just one" in run_streamer("replay", "-", ctm, status=1).stderr


def read_stream(stream, tracks="auto", speaker=None):
    """Return the speakers, their samples and the gaps."""
    speaker_map = stream.create_speaker_map(tracks, speaker)
    frames = list(stream.read_frames(speaker_map))
    gaps = [gap for frame in frames for gap in frame.gaps]
    return list(speaker_map.speakers), np.hstack([frame.samples for frame in frames]), gaps


@pytest.fixture
def alternating_tracks(demo_tracks):
    """Two speakers, each with 3 s of speech while the other is silent."""
    tracks = np.zeros((2, 9 * SAMPLE_RATE), np.float32)
    for row, source in enumerate(demo_tracks[:2]):
        onset, start = (abs(source) > 0.05).argmax(), (1 + 4 * row) * SAMPLE_RATE
        tracks[row, start : start + 3 * SAMPLE_RATE] = source[onset : onset + 3 * SAMPLE_RATE]
    return tracks


def open_fifo(path):
    os.mkfifo(fifo := path.with_suffix(".fifo"))
    threading.Thread(target=fifo.write_bytes, args=(path.read_bytes(),), daemon=True).start()
    return open_pipe(fifo)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mkv", "pcm_s16le"), ("webm", "libopus"), ("ts", "aac")]
)
def test_each_track_of_a_pipe_is_a_speaker(alternating_tracks, tmp_path, suffix, codec):
    expected = alternating_tracks
    path = encode_streams(tmp_path / f"a.{suffix}", expected[:, None], codec)
    speakers, samples, gaps = read_stream(open_fifo(path))
    assert (speakers, gaps) == (["room-1", "room-2"], [])
    assert max(abs(measure_lag_s(*pair)) for pair in zip(samples, expected, strict=True)) < 0.05


@pytest.mark.parametrize(("tracks", "speaker"), [("mix", None), ("auto", "Ana")])
def test_mixed_or_named_pipe_includes_every_track(alternating_tracks, tmp_path, tracks, speaker):
    expected = alternating_tracks
    path = encode_streams(tmp_path / "a.mkv", expected[:, None], "pcm_s16le", SAMPLE_RATE)
    speakers, samples, _ = read_stream(open_fifo(path), tracks, speaker)
    assert speakers == [speaker or "room"]
    assert np.allclose(samples[0], expected.mean(0), atol=1e-3)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [([[1, 1], [1, 1]], ["room"]), ([[1, 1], [1, 0], [0, 1]], ["room-1", "room-2"])],
)
def test_duplicate_or_mix_track_is_not_a_speaker(alternating_tracks, tmp_path, weights, expected):
    tracks = np.array(weights) @ alternating_tracks / 2
    path = encode_streams(tmp_path / "a.mkv", tracks[:, None], "pcm_s16le", SAMPLE_RATE)
    assert read_stream(open_fifo(path))[0] == expected


def test_finished_track_does_not_block_others(demo_tracks, tmp_path):
    tracks = [demo_tracks[1:2, :SAMPLE_RATE], demo_tracks[:1, : 30 * SAMPLE_RATE]]
    path = encode_streams(tmp_path / "a.mkv", tracks, "pcm_s16le", SAMPLE_RATE)
    is_released, has_closed = threading.Event(), threading.Event()

    def respond(request):
        request.wfile.write(path.read_bytes())
        is_released.wait(20)
        has_closed.set()

    with serve_http(respond) as base_url:
        stream = open_url(base_url)
        for frame in stream.read_frames(stream.create_speaker_map("all", None)):
            assert (len(frame.samples), frame.gaps) == (2, ())
            if frame.chunk_index == 100:
                assert not has_closed.is_set()
                is_released.set()
    assert is_released.is_set()


@pytest.mark.parametrize(("suffix", "codec"), [("opus", "libopus"), ("ts", "aac"), ("aac", "aac")])
def test_truncated_pipe_has_a_gap(speech, tmp_path, suffix, codec):
    path = encode_audio(tmp_path / f"a.{suffix}", speech[:, : 4 * SAMPLE_RATE], codec)
    path.write_bytes(path.read_bytes()[:-50])
    assert [gap.reason for gap in read_stream(open_fifo(path))[2]] == ["damaged"]


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed certificates for localhost, each with its key."""
    require_programs("openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    ).split()
    paths = [tmp_path_factory.mktemp("tls") / "site.pem" for _ in range(2)]
    for path in paths:
        subprocess.run([*command, "-keyout", path, "-out", path], check=True, capture_output=True)
    return paths


def serve_directory(directory, certificate=None):
    """Serve files with Range support. `/entry/start` redirects to `/list.m3u8`."""

    def respond(request):
        path = directory / request.path.lstrip("/")
        body, status = (path.read_bytes(), 200) if path.is_file() else (b"", 404)
        headers = {"Accept-Ranges": "bytes"}
        if request.path == "/entry/start":
            status, headers = 302, {"Location": "/list.m3u8"}
        elif body and (byte_range := request.headers["Range"]):
            start, end = byte_range.removeprefix("bytes=").split("-")
            last = int(end or len(body) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(body)}"
            body, status = body[int(start) : last + 1], 206
        request.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(body)

    return serve_http(respond, certificate, sends_headers=True)


def write_playlist(directory, samples, **muxer_options):
    muxer_options |= {"hls_time": "1", "hls_list_size": "0"}
    return encode_streams(directory / "list.m3u8", [samples], "aac", muxer_options=muxer_options)


@pytest.mark.parametrize("kind", ["ts", "fmp4", "byte_ranges", "encrypted"])
def test_https_playlist_is_read(speech, tmp_path, certificates, monkeypatch, kind):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates[0]))
    (tmp_path / "key.bin").write_bytes(bytes(range(16)))
    (tmp_path / "key.info").write_text(f"key.bin\n{tmp_path / 'key.bin'}\n")
    muxer_options = {
        "fmp4": {"hls_segment_type": "fmp4"},
        "byte_ranges": {"hls_flags": "single_file"},
        "encrypted": {"hls_key_info_file": str(tmp_path / "key.info")},
    }.get(kind, {})
    write_playlist(tmp_path, expected := speech[:, : 4 * SAMPLE_RATE], **muxer_options)
    with serve_directory(tmp_path, certificates[0]) as base_url:
        speakers, samples, gaps = read_stream(open_url(f"{base_url}/entry/start"))
    assert (speakers, gaps) == (["room"], [])
    assert samples.shape[1] >= expected.shape[1]
    assert abs(measure_lag_s(samples[0], expected[0])) < 0.05


@pytest.mark.parametrize("untrusted", ["playlist", "list0.ts", "list3.ts"])
def test_playlist_and_segment_certificates_are_verified(
    speech, tmp_path, certificates, monkeypatch, untrusted
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates[0]))
    playlist = write_playlist(tmp_path, speech[:, : 4 * SAMPLE_RATE])
    with (
        serve_directory(tmp_path, certificates[0]) as base_url,
        serve_directory(tmp_path, certificates[1]) as untrusted_url,
    ):
        text = playlist.read_text().replace(untrusted, f"{untrusted_url}/{untrusted}")
        playlist.write_text(text)
        url = f"{untrusted_url if untrusted == 'playlist' else base_url}/list.m3u8"
        with pytest.raises(streamer.StreamerError, match="certificate verify failed"):
            read_stream(open_url(url))


def test_missing_segment_is_a_gap(speech, tmp_path):
    write_playlist(tmp_path, speech[:, : 4 * SAMPLE_RATE])
    (tmp_path / "list2.ts").unlink()
    with serve_directory(tmp_path) as base_url:
        (gap,) = read_stream(open_url(f"{base_url}/list.m3u8"))[2]
    assert (gap.start, gap.end) == pytest.approx((2, 3), abs=0.1)


def test_mp4_with_a_trailing_index_is_read_over_https(
    demo_tracks, tmp_path, certificates, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates[0]))
    encode_audio(tmp_path / "a.m4a", expected := demo_tracks[:1, : 10 * SAMPLE_RATE], "alac")
    with serve_directory(tmp_path, certificates[0]) as base_url:
        _, samples, gaps = read_stream(open_url(f"{base_url}/a.m4a"))
    assert (measure_lag_s(samples[0], expected[0]), gaps) == (0, [])


@pytest.mark.slow
def test_truncation_of_a_pipe_is_reported_on_stderr(speech, tmp_path):
    path = encode_audio(tmp_path / "a.opus", speech[:, : 3 * SAMPLE_RATE], "libopus")
    path.write_bytes(path.read_bytes()[:-50])
    with path.open("rb") as file:
        result = run_streamer("replay", "-", "--recogniser", "vosk", "--voices", "off", stdin=file)
    assert "truncated or damaged" in result.stderr
    assert len(parse_events(result.stdout, "gap")) == 1


@pytest.mark.slow
def test_truncation_of_a_file_is_reported_on_stderr(speech, tmp_path):
    path = encode_audio(tmp_path / "a.opus", speech[:, : 3 * SAMPLE_RATE], "libopus")
    path.write_bytes(path.read_bytes()[:-50])
    result = run_streamer("replay", path, "--recogniser", "vosk", "--voices", "off")
    assert "truncated or damaged" in result.stderr
