"""A fake Hugging Face hub on loopback, with enough of the API to read a data set or a model."""

import contextlib
import dataclasses
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


class DatasetHandler(http.server.BaseHTTPRequestHandler):
    """Serves the data set `lab/text`."""

    commits: dict[str, dict[str, bytes]]
    downloads: list[str]

    def send_content(self, content, status=200):
        """Sends `content` as it is if it is bytes, and otherwise as JSON."""
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            error_code = "EntryNotFound" if "lab/text" in self.path else "RepoNotFound"
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        match = re.fullmatch(r"(?:/api)?/datasets/lab/text(?:/([\w-]+)/(\w+)/?(.*))?", path)
        if not match:
            return self.send_content({}, 404)
        endpoint, revision, name = match.groups()
        commit = revision if revision in self.commits else list(self.commits)[-1]
        files = self.commits[commit]
        if endpoint == "resolve":
            self.downloads.append(name)
            first, last = self.headers.get("range", "bytes=0-").removeprefix("bytes=").split("-")
            end = int(last) + 1 if last else None
            return self.send_content(files[name][int(first) : end], 206)
        if endpoint == "tree":
            return self.send_tree(files, name)
        if endpoint == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            requested_paths = urllib.parse.parse_qs(body)["paths"]
            entries = list_tree_entries(files)
            return self.send_content(
                [entry for entry in entries if entry["path"] in requested_paths]
            )
        self.send_content({"id": "lab/text", "sha": commit})

    def send_tree(self, files, directory):
        entries = list_tree_entries(files)
        is_full_listing = not directory and "recursive=true" in self.path.lower()
        if not is_full_listing:
            entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == directory]
        self.send_content(entries, 200 if entries else 404)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def list_tree_entries(files):
    """Returns the API's description of each of `files` and of their parent directories."""
    entries = [
        {
            "type": "file",
            "path": name,
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }
        for name, content in files.items()
    ]
    directories = {name.rpartition("/")[0] for name in files} - {""}
    return entries + [{"type": "directory", "path": name, "oid": "0"} for name in directories]


@contextlib.contextmanager
def serve_dataset(commits):
    """Serves `commits`, each one's files by its hash, with the last as the branch `main`.

    Yields the URL, and a list to which the name of each downloaded file is appended.
    """
    downloads = []
    with _run_server(DatasetHandler, commits=commits, downloads=downloads) as url:
        yield url, downloads


@dataclasses.dataclass
class ModelRepository:
    """The model `lab/model`. A test may change any field while it is served."""

    commits: dict[str, dict[str, bytes]]  # Each commit's files.
    branches: dict[str, str]
    is_gated: bool = False
    is_mirror: bool = False  # Its 404 responses then have no error code.
    error_statuses: dict[str, int] = dataclasses.field(default_factory=dict)  # By file, or "api".
    downloads: list[str] = dataclasses.field(default_factory=list)  # Of whole files.


class ModelHandler(http.server.BaseHTTPRequestHandler):
    """Serves a `ModelRepository`."""

    repository: ModelRepository

    def send_reply(self, status, body=b"", **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            if not (name == "X_Error_Code" and status == 404 and self.repository.is_mirror):
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        repository = self.repository
        path = self.path.partition("?")[0]
        api_match = re.fullmatch(r"/api/models/lab/model(?:/revision/([^/]+))?", path)
        file_match = re.fullmatch(r"/lab/model/resolve/([^/]+)/(.+)", path)
        if not api_match and not file_match:
            return self.send_reply(401, X_Error_Code="RepoNotFound")
        revision = urllib.parse.unquote((api_match or file_match)[1] or "main")
        commit = repository.branches.get(revision, revision)
        if status := repository.error_statuses.get("api" if api_match else file_match[2]):
            return self.send_reply(status)
        if commit not in repository.commits:
            return self.send_reply(404, X_Error_Code="RevisionNotFound")
        if file_match:
            return self.send_file(commit, file_match[2])
        siblings = [{"rfilename": name} for name in repository.commits[commit]]
        self.send_reply(
            200, json.dumps({"id": "lab/model", "sha": commit, "siblings": siblings}).encode()
        )

    def send_file(self, commit, name):
        if self.repository.is_gated:
            return self.send_reply(401, X_Error_Code="GatedRepo")
        content = self.repository.commits[commit].get(name)
        if content is None:
            return self.send_reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if byte_range := self.headers.get("Range"):
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            return self.send_reply(206, content[first : last + 1])
        if self.command == "GET":
            self.repository.downloads.append(name)
        self.send_reply(200, content, X_Repo_Commit=commit, ETag=hashlib.sha1(content).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def serve_model(repository):
    """Returns a context manager that serves `repository`, and yields the URL."""
    return _run_server(ModelHandler, repository=repository)


@contextlib.contextmanager
def _run_server(handler_class, **attributes):
    """Serves a subclass of `handler_class` with these class attributes, and yields the URL."""
    handler = type("Handler", (handler_class,), attributes)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
