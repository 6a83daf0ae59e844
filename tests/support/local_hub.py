"""A Hugging Face hub on loopback, with a repository whose `main` a test can move, and others."""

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
        self.others = {}  # further repositories' files, by name. Any other name is the one above.
        self.refusals = {}  # by repository: a status and the hub's code for it
        self.token = None  # with which those are served after all
        self.cut_paths = set()  # whose downloads break off half way
        self.stall = None  # an event, which such a download first waits for
        self.downloads = []  # the paths that were asked for whole

    def push(self, files):
        self.main = hashlib.sha1(repr((self.main, files)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def add(self, name, files):
        """Adds a further repository. Each file is bytes, or a value to write as JSON."""
        self.others[name] = commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit] = {
            path: each if isinstance(each, bytes) else json.dumps(each).encode()
            for path, each in files.items()
        }
        return commit

    def answer(self, url, authorization):
        """Returns the status, the headers and the body."""
        path = unquote(urlsplit(url).path)
        file = re.fullmatch("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        api = re.fullmatch("/api/models/([^/]+/[^/]+)(?:/(?:tree|revision)/([^/]+))?", path)
        if not (match := file or (self.has_api and api)):
            return 404, {}, b""
        status, code = self.refusals.get(match[1], (None, None))
        # A gated repository shows its list of files to anyone.
        if status and authorization != f"Bearer {self.token}" and (file or code != "GatedRepo"):
            return status, {"x-error-code": code} if code else {}, b""
        commit = self.others.get(match[1], self.main) if match[2] in ("main", None) else match[2]
        if file or commit not in self.commits:
            return self._file(commit, file and file[3])
        tree = [{"type": "file", "path": x, "size": 1, "oid": "0"} for x in self.commits[commit]]
        info = {"id": match[1], "sha": commit, "siblings": [{"rfilename": x["path"]} for x in tree]}
        return 200, {}, json.dumps(tree if "/tree/" in path else info).encode()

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
            status, headers, body = hub.answer(self.path, self.headers["authorization"])
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            body, path = self.do_HEAD(), self.path.split("/", 5)[-1]
            hub.downloads += [path] * ("/resolve/" in self.path)
            if path in hub.cut_paths:
                self.wfile.write(body[: len(body) // 2])
                if hub.stall:
                    hub.stall.wait(60)
            else:
                self.wfile.write(body)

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
