"""As much of the Hugging Face hub as its client needs to download, on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.rig.loopback import InBackground

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(InBackground, ThreadingHTTPServer):
    """`env` points a process at it, with a cache of its own. `downloads` lists each file sent."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.tokens, self.downloads, self.requests = {}, {}, [], 0
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }

    def publish(self, name, folder, branch="main", token=None):
        """Returns the commit. With `token`, the files are gated."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _digest(b"".join(files.values()))
        self.revisions.setdefault(name, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        self.tokens[name] = token
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route[1] not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        name, verb, revision, file = route.groups()
        if (found := hub.revisions[name].get(revision or "main")) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
                for path, data in files.items()
            ]
            return self._answer(200, {}, json.dumps(tree).encode())
        if verb != "resolve":
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self._answer(200, {}, json.dumps(about).encode())
        if hub.tokens[name] and self.headers["Authorization"] != f"Bearer {hub.tokens[name]}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = files[file]
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            start, end = int(part[1]), min(int(part[2]) + 1, len(data))
            stretch = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
            return self._answer(206, stretch, data[start:end])
        if self.command == "GET":
            hub.downloads.append(f"{name}/{file}")
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": _digest(data)}, data)

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
