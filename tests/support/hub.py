"""A stand-in for the Hugging Face hub, for the real client to talk to, and models that differ slightly."""

import contextlib
import hashlib
import json
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save_file

from tests.support.models import tiny_model

NAME = "someone/tiny"


def fine_tuned(folder, tensor="model.layers.2.mlp.up_proj.weight"):
    """Make `folder` a copy of the tiny Qwen3 in which one tensor has moved a little."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(tiny_model("qwen3"), folder)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        if tensor in tensors:
            save_file(tensors | {tensor: tensors[tensor] * 1.01}, file)
    return folder


class Hub(ThreadingHTTPServer):
    """Holds one repository, `NAME`, which answers as a model and as a data set."""

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.slow_clients = set()
        """While a client's IP address is in here, its weights come a byte at a time."""
        self.commits = {}
        self.branches = {}

    def push(self, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        prefix = "(?:/api/models|/api/datasets|/datasets)?"
        route = re.fullmatch(rf"{prefix}/{NAME}(?:/([\w-]+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if not route:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = route.groups()
        commit = self.server.branches.get(revision or "main", revision)
        if commit not in self.server.commits:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if name and name not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etags[name]}"'})
        if kind in ("tree", "paths-info"):
            names = [name for name in files if name in form.get("paths", files)]
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": etags[name]} for name in names]
        else:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(listing).encode(), {})

    do_HEAD = do_POST = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(OSError):  # The client has gone.
                self.write_body(content)

    def write_body(self, content):
        sent = 0
        while self.path.endswith(".safetensors") and self.client_address[0] in self.server.slow_clients:
            sent += self.wfile.write(content[sent : sent + 1])
            time.sleep(0.2)
        self.wfile.write(content[sent:])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(host="127.0.0.1"):
    with Hub(host) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def running_hub(cache, monkeypatch):
    """This process, and those that it starts, use the stand-in and an empty cache."""
    with serving_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        for key, value in env.items():
            monkeypatch.setenv(key, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub
