"""A model hub on loopback, whose branches a test can move."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

NAME = "someone/tiny"


class Hub:
    """It has one repository, `NAME`, and refuses any other as a gated one would be."""

    def __init__(self):
        self.commits, self.branches, self.address = {}, {}, None

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit

    def answer(self, path):
        if NAME not in path:
            return 403, {"X-Error-Message": "Its owner has not let you in."}, b""
        _, revision, *name = path.partition(f"{NAME}/")[2].split("/")
        commit = self.branches.get(revision, revision)
        files = self.commits[commit]
        if "/revision/" in path:
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        oids = {each: hashlib.sha1(content).hexdigest() for each, content in files.items()}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files
            ]
            return 200, {}, json.dumps(tree).encode()
        if name[0] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{oids[name[0]]}"'}, files[name[0]]


@contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, body = hub.answer(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
