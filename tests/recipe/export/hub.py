"""Stand-ins for the Hub on loopback: one serves a folder as every repository, and one takes uploads."""

import base64
import collections
import contextlib
import json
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


@contextlib.contextmanager
def accepting(repositories, token):
    """Yields the address of a Hub that takes uploads into `repositories`: {name: {"private", "files"}}."""

    class Uploads(BaseHTTPRequestHandler):
        def reply(self, body, status=HTTPStatus.OK):
            content = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            name = self.path.partition("?")[0].removeprefix("/api/models/").removesuffix("/revision/main")
            if not (found := repositories.get(name)):
                return self.reply({}, HTTPStatus.NOT_FOUND)
            files = [{"rfilename": file} for file in found["files"]]
            return self.reply({"id": name, "private": found["private"], "siblings": files})

        def do_POST(self):
            first, *lines = map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines())
            if self.headers["Authorization"] != f"Bearer {token}":
                return self.reply({"error": "Invalid credentials"}, HTTPStatus.UNAUTHORIZED)
            if self.path == "/api/repos/create":
                name = f"{first['organization'] or 'me'}/{first['name']}"
                status = HTTPStatus.CONFLICT if name in repositories else HTTPStatus.OK
                is_private = bool(first.get("private")) or first.get("visibility") == "private"
                repositories.setdefault(name, {"private": is_private, "files": {}})
                return self.reply({"url": f"{address}/{name}"}, status)
            if "/preupload/" in self.path:
                return self.reply(
                    {"files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in first["files"]]}
                )
            name = "/".join(self.path.split("/")[3:5])
            for line in lines:
                files, change = repositories[name]["files"], line["value"]
                if line["key"] == "file":
                    files[change["path"]] = base64.b64decode(change["content"])
                else:
                    del files[change["path"]]
            return self.reply({"commitUrl": f"{address}/{name}/commit/{'1' * 40}", "commitOid": "1" * 40})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()
