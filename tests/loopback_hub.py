"""As much of the Hub's HTTP API as pushing and loading a model needs, in memory, on 127.0.0.1."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def revision(self, repo):
        return hashlib.sha1(repr(sorted(self.server.repos[repo].items())).encode()).hexdigest()

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            self.server.repos.setdefault(repo, {})
            return self.reply({"url": f"{self.server.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        files = self.server.repos[repo]
        if action == "preupload":
            request = json.loads(body)
            # Only the .gitignore at the root counts: the one in this commit, or else the one that is there.
            patterns = request.get("gitIgnore", files.get(".gitignore", b"").decode()).split()
            for file in request["files"]:
                ignored = any(fnmatch(file["path"].rpartition("/")[2], pattern) for pattern in patterns)
                file.update(uploadMode="regular", shouldIgnore=ignored)
            return self.reply(request)
        if repo in self.server.fail_once:
            self.server.fail_once.remove(repo)
            return self.reply({"error": "This commit was made to fail."}, 400)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                self.server.history.append((repo, line["value"]["path"], files[line["value"]["path"]]))
        revision = self.revision(repo)
        return self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{revision}", "commitOid": revision})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, rest = re.fullmatch(r"(?:/api/models|/api/resolve-cache/models)?/([^/]+/?[^/]*)(.*)", path).groups()
        if repo not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files, revision = self.server.repos[repo], self.revision(repo)
        if rest.startswith("/resolve/") and (name := rest.split("/", 3)[3]) in files:
            return self.reply(files[name], ETag=hashlib.sha1(files[name]).hexdigest(), X_Repo_Commit=revision)
        if re.fullmatch(r"/tree/[^/]+", rest):
            entries = [(name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items()]
            return self.reply([{"type": "file", "path": name, "size": size, "oid": oid} for name, size, oid in entries])
        if not rest or rest.startswith("/revision/"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply({"id": repo, "sha": revision, "tags": [], "siblings": siblings})
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)

    do_HEAD = do_GET


@contextmanager
def loopback_hub():
    """Yields a server with `url`, and `repos`, which maps a repo id to its files' bytes.

    `history` lists the repo id, name and bytes of every upload. A repo in `fail_once` refuses its next commit.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.history, server.fail_once = [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
