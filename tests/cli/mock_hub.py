"""As much of the Hub's API as publishing and loading one kernel repo takes, on loopback."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "someone/kimi-kernels"


def digest(contents):
    return hashlib.sha1(contents).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # name -> path -> contents
        self.requests = []
        self.refusal = None  # a status for all requests

    def head(self, branch):
        return digest(repr(sorted(self.branches[branch].items())).encode())

    def branch_of(self, revision):
        return next(name for name in self.branches if revision in (name, self.head(name)))

    def answer(self, method, path, body):
        """JSON for a call of the API, or None for a call that it does not know."""
        if (method, path) == ("POST", "/api/repos/create"):
            request = json.loads(body)
            if (f"{request['organization']}/{request['name']}", request.get("type")) != (REPO, "kernel"):
                return None
            self.branches.setdefault("main", {})
            return {"url": f"{self.url}/kernels/{REPO}"}
        if (method, path) == ("POST", "/api/validate-yaml"):
            return {}
        match method, path.removeprefix(f"/api/kernels/{REPO}/").split("/"):
            case "POST", ["branch", name]:
                self.branches.setdefault(name, dict(self.branches["main"]))
                return {}
            case "POST", ["preupload", _]:
                upload = {"uploadMode": "regular", "shouldIgnore": False}
                return {"files": [upload | {"path": file["path"]} for file in json.loads(body)["files"]]}
            case "POST", ["commit", name]:
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        self.branches[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del self.branches[name][line["value"]["path"]]
                return {
                    "commitOid": self.head(name),
                    "commitUrl": f"{self.url}/kernels/{REPO}/commit/{self.head(name)}",
                }
            case "GET", ["refs"]:
                refs = [{"name": n, "ref": f"refs/heads/{n}", "targetCommit": self.head(n)} for n in self.branches]
                return {"branches": refs, "tags": [], "converts": []}
            case "GET", ["revision", revision]:
                return {"id": REPO, "sha": self.head(self.branch_of(revision))}
            case "GET", ["tree", revision, *folder]:
                files = self.branches[self.branch_of(revision)]
                if folder:
                    folders = sorted(
                        {"/".join(name.split("/")[:2]) for name in files if name.startswith(f"{folder[0]}/")}
                    )
                    return [{"type": "directory", "path": name, "oid": digest(name.encode())} for name in folders]
                return [{"type": "file", "path": n, "size": len(x), "oid": digest(x)} for n, x in files.items()]


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if path.startswith(prefix := f"/kernels/{REPO}/resolve/"):
            revision, name = path.removeprefix(prefix).split("/", 1)
            branch = hub.branch_of(revision)
            contents = hub.branches[branch].get(name)
            headers = {"X-Error-Code": "EntryNotFound"} if contents is None else {"ETag": f'"{digest(contents)}"'}
            headers["X-Repo-Commit"] = hub.head(branch)
        else:
            answer = hub.answer(self.command, path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            contents, headers = None if answer is None else json.dumps(answer).encode(), {}
        self.send_response(hub.refusal or (404 if contents is None else 200))
        for name, value in (headers | {"Content-Length": len(contents or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(contents or b"")

    do_GET = do_HEAD = do_POST = serve

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
