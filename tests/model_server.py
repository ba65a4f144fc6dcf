"""An HTTP server on loopback that serves model files as Hugging Face and Vosk's site do."""

import hashlib
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ModelRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.files` by file name. Each request consumes one of `server.faults[method]`."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        faults = self.server.faults[self.command]
        fault = faults.pop(0) if faults else None
        content = self.server.files.get(self.path.rpartition("/")[2])
        if content is None or isinstance(fault, int):
            self.send_response(fault or 404)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(content) - offset))
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[offset : len(content) * 3 // 4 if fault else None])
        if fault == "stall":
            self.rfile.read()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_models(files, certificate_path=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelRequestHandler) as server:
        server.files, server.requests, server.faults = dict(files), [], {"GET": [], "HEAD": []}
        server.url = f"{'https' if certificate_path else 'http'}://127.0.0.1:{server.server_port}"
        if certificate_path:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate_path)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
