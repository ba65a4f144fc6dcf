"""Both downloaders, against a loopback server that injects faults."""

import hashlib
import subprocess

import huggingface_hub
import pytest

from streamer.model_store import download
from tests.conftest import require_programs
from tests.fixtures import reserve_port
from tests.model_server import serve_models

CONTENT = bytes(range(256)) * 400
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server():
    with serve_models({"weights.bin": CONTENT}) as server:
        yield server


@pytest.fixture(params=["hub", "url"])
def download_from(request, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    huggingface_hub.close_session()  # It holds the trusted certificates.

    def download_from(url):
        if request.param == "url":
            return download.download_url(f"{url}/weights.bin", tmp_path, f"sha256:{SHA256}")
        monkeypatch.setenv("HF_ENDPOINT", url)
        return download.download_hub_file("a/b", "weights.bin", tmp_path, sha256=SHA256)

    yield download_from
    huggingface_hub.close_session()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 503])
def test_transient_status_is_retried(server, download_from, method, status):
    server.faults[method] = [status]
    assert download_from(server.url).read_bytes() == CONTENT


@pytest.mark.parametrize("fault", ["truncate", pytest.param("stall", marks=pytest.mark.slow)])
def test_interrupted_transfer_resumes_at_its_offset(server, download_from, monkeypatch, fault):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setattr(download, "_TIMEOUT", download.httpx2.Timeout(1))
    server.faults["GET"] = [fault]
    assert download_from(server.url).read_bytes() == CONTENT
    assert server.requests[-1][2]["Range"] == "bytes=76800-"


def test_persistent_failure_names_the_status(server, download_from):
    server.faults["GET"] = [503] * 100
    with pytest.raises(download.DownloadError, match=r"^status 503 for weights\.bin$"):
        download_from(server.url)


def test_unreachable_server_is_not_retried(download_from, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("The download was retried."))
    with pytest.raises(download.DownloadError, match="ConnectError"):
        download_from(f"http://127.0.0.1:{reserve_port()}")


def test_wrong_checksum_leaves_no_file(server, download_from, tmp_path):
    server.files["weights.bin"] = b"<html>"
    with pytest.raises(download.DownloadError, match="checksum"):
        download_from(server.url)
    assert not (tmp_path / "weights.bin").exists()


def test_token_is_sent_to_the_hub_only(server, download_from, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    download_from(server.url)
    for _, path, headers in server.requests:
        assert headers["Authorization"] == ("Bearer hf_example" if "/resolve/" in path else None)
        assert path.endswith("/weights.bin") and "torch" not in headers["User-Agent"]


def test_private_certificate_authority_is_trusted(download_from, tmp_path, monkeypatch):
    require_programs("openssl")
    path = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-keyout", path, "-out", path], check=True, capture_output=True
    )
    with serve_models({"weights.bin": CONTENT}, path) as server:
        with pytest.raises(download.DownloadError, match="CERTIFICATE_VERIFY_FAILED"):
            download_from(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        huggingface_hub.close_session()
        assert download_from(server.url).read_bytes() == CONTENT
