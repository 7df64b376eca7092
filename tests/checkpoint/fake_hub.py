"""Answers huggingface_hub's requests from folders, with no socket."""

import hashlib
import re

import httpx2


class FakeHub:
    def __init__(self):
        self.commits = {}  # (repo, revision) -> (commit, files)
        self.requests = []
        self.downloads = []  # names of files fetched whole
        self.is_reachable = True
        self.on_download = lambda name: None

    def publish(self, repo, folder):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[repo, "main"] = self.commits[repo, commit] = commit, files
        return repo

    @property
    def shard_downloads(self):
        return [name for name in self.downloads if name.endswith(".safetensors")]

    def client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self._answer))

    def _answer(self, request):
        self.requests.append(request)
        if not self.is_reachable:
            raise httpx2.ConnectError("no route to host")
        route = re.match(r"(?:/api/models)?/(.+)/(?:tree|resolve)/(\w+)/?(.*)", request.url.path)
        if not route or route.group(1, 2) not in self.commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        (commit, files), name = self.commits[route.group(1, 2)], route[3]
        if not name:
            listing = [
                {"type": "file", "path": path, "size": len(data), "oid": "0" * 40}
                for path, data in files.items()
            ]
            return httpx2.Response(200, json=listing)
        if name not in files:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        return self._serve(request, name, files[name], commit)

    def _serve(self, request, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers | {"Content-Length": str(len(data))})
        if span := re.fullmatch(r"bytes=0-(\d+)", request.headers.get("Range", "")):
            return httpx2.Response(206, headers=headers, content=data[: int(span[1]) + 1])
        self.on_download(name)
        self.downloads.append(name)
        return httpx2.Response(200, headers=headers, content=data)
