"""A Hugging Face hub on loopback, with one repository whose `main` a test can move."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LocalHub:
    def __init__(self):
        self.commits = {}  # each has its files' bytes, by path
        self.main = None
        self.absent_status = 404  # a mirror may say 403
        self.broken_paths = set()
        self.has_api = True

    def push(self, files):
        self.main = hashlib.sha1(repr((self.main, files)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, url):
        """Returns the status, the headers and the body."""
        path = unquote(urlsplit(url).path)
        if match := re.fullmatch("/[^/]+/[^/]+/resolve/([^/]+)/(.+)", path):
            return self._file(self.main if match[1] == "main" else match[1], match[2])
        match = re.fullmatch("/api/models/([^/]+/[^/]+)/(tree|revision)/([^/]+)", path)
        if not (match and self.has_api):
            return 404, {}, b""
        commit = self.main if match[3] == "main" else match[3]
        tree = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in self.commits[commit]]
        body = tree if match[2] == "tree" else {"id": match[1], "sha": commit}
        return 200, {}, json.dumps(body).encode()

    def _file(self, commit, path):
        if commit not in self.commits:
            return 404, {"x-error-code": "RevisionNotFound"}, b""
        if path in self.broken_paths:
            return 403, {}, b""
        if (content := self.commits[commit].get(path)) is not None:
            etag = f'"{hashlib.sha256(content).hexdigest()}"'
            return 200, {"x-repo-commit": commit, "etag": etag}, content
        if self.absent_status == 404:
            return 404, {"x-repo-commit": commit, "x-error-code": "EntryNotFound"}, b""
        return self.absent_status, {}, b""


@contextmanager
def local_hub(monkeypatch, home):
    """Points this process and its children at a new hub, with their cache in `home`."""
    hub = LocalHub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    for name in [each for each in os.environ if each.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("trtserve.repository.discovery.hub._revisions", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "*")
        try:
            yield hub
        finally:
            server.shutdown()


def forget_hub(monkeypatch):
    """Leaves this process knowing no more than one that has just started."""
    monkeypatch.setattr("trtserve.repository.discovery.hub._revisions", {})
