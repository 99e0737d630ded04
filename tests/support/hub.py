"""A Hub on the loopback interface, with as much of the API as the real client needs to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.commits, self.large = {}, {}, {}  # repo -> branch -> sha; sha -> files; oid -> bytes
        self.history, self.served, self.refuse_uploads = [], [], False
        self.requests = []  # method, path with its query, token, body
        self.meddle = lambda handler: False  # sees each request first, and returns True if it has answered
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def commit(self, repo, files, branch="main"):
        sha = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = dict(files)
        self.branches.setdefault(repo, {})[branch] = sha
        return sha

    def resolve(self, repo, revision):
        return self.branches[repo].get(revision) or (revision if revision in self.commits else None)

    def files(self, repo, revision="main"):
        return self.commits[self.resolve(repo, revision)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
        return True

    def missing(self, what, sha=None):
        self.answer({"error": what}, 404, {"X-Error-Code": f"{what}NotFound"} | ({"X-Repo-Commit": sha} if sha else {}))

    def route(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, self.path, self.headers.get("Authorization"), body))
        if hub.meddle(self):
            return None
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or 'me'}/{request['name']}"
            if repo not in hub.branches:
                hub.commit(repo, {})
            return self.answer({"url": f"{hub.url}/{repo}"})
        if path.startswith("/upload/"):
            hub.large[path[8:]] = body
            return self.answer({"error": "the upload was refused"}, 400) if hub.refuse_uploads else self.answer({})
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/([\w-]+)(?:/([^/]+)(?:/(.+))?)?)?", path)
        if not match or match[1] not in hub.branches:
            return self.missing("Repo")
        repo, action, revision, name = match[1], match[2] or "revision", unquote(match[3] or "main"), match[4]
        name = name and unquote(name)
        if action == "info":
            return self.large_files(json.loads(body))
        if action == "branch":
            hub.branches[repo].setdefault(revision, hub.branches[repo]["main"])
            return self.answer({})
        if not (sha := hub.resolve(repo, revision)):
            return self.missing("Revision")
        return getattr(self, f"on_{action}", lambda *_: self.missing("Entry"))(repo, revision, sha, name, body)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def large_files(self, request):
        uploads = [
            o | {"actions": {"upload": {"href": f"{self.server.url}/upload/{o['oid']}"}}} for o in request["objects"]
        ]
        self.answer({"transfer": "basic", "objects": uploads})

    def on_revision(self, repo, revision, sha, name, body):
        siblings = [{"rfilename": file, "size": len(data)} for file, data in self.server.commits[sha].items()]
        self.answer({"id": repo, "sha": sha, "private": False, "siblings": siblings})

    def on_tree(self, repo, revision, sha, name, body):
        files = [(file, data) for file, data in self.server.commits[sha].items() if file.startswith(name or "")]
        self.answer([{"type": "file", "path": f, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for f, d in files])

    def on_preupload(self, repo, revision, sha, name, body):
        modes = {
            f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in json.loads(body)["files"]
        }
        self.answer({"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]})

    def on_commit(self, repo, revision, sha, name, body):
        hub, files = self.server, dict(self.server.commits[sha])
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = hub.large[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        is_request = "create_pr" in parse_qs(urlparse(self.path).query)
        sha = hub.commit(repo, files, "pull-request" if is_request else revision)
        hub.history.append(sha)
        request = {"pullRequestUrl": f"{hub.url}/{repo}/discussions/1"} if is_request else {}
        self.answer({"commitOid": sha, "commitUrl": f"{hub.url}/{repo}/commit/{sha}"} | request)

    def on_resolve(self, repo, revision, sha, name, body):
        if (data := self.server.commits[sha].get(name)) is None:
            return self.missing("Entry", sha)
        headers, status = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": sha}, 200
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2]) + 1], 206
        if self.command == "GET":
            self.server.served.append((name, len(data)))
        return self.answer(data, status, headers)
