"""A mock Hub on the loopback interface, with the endpoints for uploads and downloads."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_dummy_token_for_tests"


class MockHub(ThreadingHTTPServer):
    """`repos` maps names to the files of their main branch, and `branches` maps (name, branch) to files.

    `commit_failure` is a status for commits, or "cut" to drop the connection. `outages` maps path suffixes to
    the status with which reading them fails. `before_commit` is called as each commit arrives.
    `private_repos` contains the names of the private repositories.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.branches, self.commits = {}, {}, {}
        self.private_repos = set()
        self.commit_failure, self.outages, self.before_commit = None, {}, lambda: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_files(self, repo, revision):
        """Return the files of `revision` by name, or None if it does not exist."""
        return self.repos[repo] if revision == "main" else (self.branches | self.commits).get((repo, revision))

    def get_head_commit(self, repo, revision="main"):
        files = dict(self.get_files(repo, revision))
        commit = hashlib.sha1(b"".join(name.encode() + data for name, data in files.items())).hexdigest()
        self.commits[repo, commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return self.send_reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            exists = repo in hub.repos
            if not exists and (request.get("private") or request.get("visibility") == "private"):
                hub.private_repos.add(repo)
            hub.repos.setdefault(repo, {})
            return self.send_reply({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)
        repo, action, revision = re.match(r"/api/models/([^/]+/[^/]+)/([\w-]+)/(.*)", unquote(path)).groups()
        files = hub.get_files(repo, revision)
        if action == "branch":
            hub.branches.setdefault((repo, revision), dict(hub.repos[repo]))
            return self.send_reply({}, 200 if files is None else 409)
        if files is None:
            return self.send_reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_reply({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        if hub.commit_failure == "cut":
            return self.connection.close()
        if hub.commit_failure:
            return self.send_reply({"error": "Service unavailable"}, hub.commit_failure)
        hub.before_commit()
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit") not in (None, hub.get_head_commit(repo, revision)):
            return self.send_reply({"error": "A commit has happened since"}, 412)
        for change in changes:
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            else:
                del files[change["value"]["path"]]
        commit = hub.get_head_commit(repo, revision)
        self.send_reply({"commitOid": commit, "commitUrl": f"{hub.url}/{repo}/commit/{commit}"})

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        for suffix, status in hub.outages.items():
            if path.endswith(suffix):
                return self.send_reply({"error": "Service unavailable"}, status)
        found = re.match(r"(/api/models)?/([^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*))?", path)
        if not found or found[2] not in hub.repos:
            return self.send_reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        is_api, repo, action = found[1], found[2], found[3]
        revision, name = unquote(found[4] or "main"), unquote(found[5] or "")
        if (files := hub.get_files(repo, revision)) is None:
            return self.send_reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit = hub.get_head_commit(repo, revision)
        if is_api and action != "tree":
            siblings = [{"rfilename": name} for name in files]
            is_private = repo in hub.private_repos
            return self.send_reply({"id": repo, "sha": commit, "private": is_private, "tags": [], "siblings": siblings})
        if is_api and not name:
            return self.send_reply(
                [{"type": "file", "path": key, "size": len(files[key]), "oid": key} for key in files]
            )
        if name not in files:
            return self.send_reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.send_reply(files[name], headers={"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET
