"""A stand-in for the Hub on loopback, which serves one folder as every repository."""

import collections
import contextlib
import threading
import zlib
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(folder, outages, is_mirror=False):
    """Yields its address. `outages` says how many requests for a file fail before one is served."""
    left = collections.Counter(outages)

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            left[path.name] -= 1
            if left[path.name] >= 0:
                self.send_response(HTTPStatus.SERVICE_UNAVAILABLE)
            elif content:
                self.send_response(HTTPStatus.OK)
                self.send_header("ETag", f'"{zlib.crc32(content)}"')
            else:
                self.send_response(HTTPStatus.NOT_FOUND)
                if not is_mirror:
                    self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
