"""A stand-in for the Hub on the loopback interface: one repository, with every file sent inside its commit."""

import base64
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub.constants

REPOSITORY = "someone/model"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files]
        self.answer(files, 200 if "/tree/" in self.path else 404)

    def do_POST(self):
        hub, body, route = self.server, self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if "/preupload/" in route:  # the client has measured its files by now, and reads them afterwards
            hub.open.wait(60)
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": each["path"]} | modes for each in json.loads(body)["files"]]})
        elif "/commit/" in route:
            self.commit([json.loads(line) for line in body.splitlines()])
        else:
            self.answer({"url": f"{hub.url}/{REPOSITORY}"})

    def commit(self, lines):
        hub = self.server
        if hub.refuses:
            return self.answer({"error": "no room"}, 403)
        for line in lines[1:]:
            if line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
            else:
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        hub.commits.append((lines[0]["value"]["summary"], dict(hub.files)))
        return self.answer({"commitUrl": f"{hub.url}/{REPOSITORY}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def answer(self, value, status=200):
        text = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *unused):
        pass


@contextmanager
def serving_hub():
    """In a worker, which from then on knows no other Hub. Uploads stall while `open` is not set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.open = f"http://127.0.0.1:{hub.server_port}", threading.Event()
        hub.files, hub.commits, hub.refuses = {}, [], False
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="stand-in", no_proxy="127.0.0.1")
        # The fork server has read the environment already.
        vars(huggingface_hub.constants).update(ENDPOINT=hub.url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
