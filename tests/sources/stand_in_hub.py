"""As much of the hub's HTTP interface as its client needs to list and download files."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

LISTING = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>.+))?")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.gated = set()
        self.failure = None
        self.forbidden = set()
        self.listings = 0
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo, files, branch="main"):
        """`files` is a folder, a mapping of names to bytes, or names that are their own content."""
        if hasattr(files, "iterdir"):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        elif not isinstance(files, dict):
            files = {name: name.encode() for name in files}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        revisions = self.repositories.setdefault(repo, {})
        revisions[branch] = revisions[commit] = (commit, files)
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = urlsplit(self.path).path, self.server
        route = LISTING.fullmatch(path) or FILE.fullmatch(path)
        if hub.failure or route is None:
            return self.answer(hub.failure or 400)
        if route["repo"] not in hub.repositories:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        found = hub.repositories[route["repo"]].get(unquote(route["revision"] or "main"))
        if found is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route.re is LISTING:
            return self.list_files(route["repo"], *found)
        return self.send_file(route["repo"], unquote(route["name"]), *found)

    do_HEAD = do_GET

    def list_files(self, repo, commit, files):
        self.server.listings += 1
        listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, {"Content-Type": "application/json"}, json.dumps(listing).encode())

    def send_file(self, repo, name, commit, files):
        if repo in self.server.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if repo in self.server.forbidden:
            return self.answer(403)
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
