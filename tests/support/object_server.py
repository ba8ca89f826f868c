"""A loopback server that shows a folder as an S3 bucket, a web site and a Hub repository."""

import contextlib
import json
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tokenfeed import Corpus

KEY, SECRET, TOKEN = "AKIADUMMYKEY", "dummy-secret", "hf_dummytoken"
PAGE = 1000  # Names in one page of a listing.


def use_no_cloud(environment):
    """Gives every store dummy keys and a closed loopback port, for tests that pass no others.

    Without keys, obstore would ask a cloud's metadata address. The Hub's client is put offline,
    so that no test downloads a tokenizer.
    """
    for name in [name for name in environment if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del environment[name]
    nowhere = "http://127.0.0.1:9"
    environment.update(
        AWS_ENDPOINT=nowhere,
        AWS_METADATA_ENDPOINT=nowhere,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AZURE_STORAGE_ENDPOINT=nowhere,
        AZURE_STORAGE_ACCOUNT_NAME="dummy",
        AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=",
        GOOGLE_BASE_URL=nowhere,
        GOOGLE_SKIP_SIGNATURE="true",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
    )


class Request(NamedTuple):
    kind: str  # "list" or "get"; and on the Hub "commit", "tree" or "resolve".
    name: str  # Of the file or folder, under the root.
    size: int  # The bytes asked for.
    query: dict
    headers: dict


class ObjectServer(ThreadingHTTPServer):
    """`fault(request)` may return a status, a status with headers, "cut", "hang", "drop", or
    "whole" to ignore the range."""

    request_queue_size = 512

    def __init__(self, root, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.root = Path(root)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.connections = [], set()
        self.fault = lambda request: None
        self.etag = '"{}"'  # How the ETag is written. If empty, none is sent.
        self.obeys_conditions = True
        self.commit = "a" * 40
        self.signature = "signed-1"  # Only this one is valid. Another one makes the URLs expire.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        """Clients hang up at any time."""

    def url(self, path, scheme="s3"):
        name = str(path).removeprefix(str(self.root))
        if scheme == "http":
            return f"{self.endpoint}/bucket{quote(name, '/*')}"
        return ("hf://datasets/org/repo" if scheme == "hf" else f"{scheme}://bucket") + name

    def options(self, scheme="s3", **more):
        return {
            "s3": dict(endpoint=self.endpoint, access_key_id=KEY, secret_access_key=SECRET),
            "gs": dict(base_url=self.endpoint, skip_signature=True),
            "hf": dict(endpoint=self.endpoint, token=TOKEN),
            "http": {},
        }[scheme] | more

    def corpus(self, paths, scheme="s3", storage_options=(), **options):
        """The corpus of the URLs of these paths under the root."""
        if "label_masks" in options:
            options["label_masks"] = [self.url(mask, scheme) for mask in options["label_masks"]]
        urls = [self.url(path, scheme) for path in (paths if isinstance(paths, list) else [paths])]
        return Corpus(
            urls, storage_options=self.options(scheme, **dict(storage_options)), **options
        )

    def etag_of(self, path):
        return self.etag.format(f"{path.stat().st_mtime_ns:x}-{path.stat().st_size:x}")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.connections.add(self.connection)
        url = urlsplit(self.path)
        query, parts = dict(parse_qsl(url.query)), unquote(url.path).split("/")[1:]
        if parts[0] == "api":
            kind, name = ("tree", "/".join(parts[6:])) if "tree" in parts[4:5] else ("commit", "")
        elif parts[0] == "datasets":
            kind, name = "resolve", "/".join(parts[5:])
        elif "list-type" in query:
            kind, name = "list", query.get("prefix", "")
        else:
            kind, name = "get", "/".join(parts[1:])
        first, _, last = self.headers.get("Range", "bytes=0-0")[6:].partition("-")
        self.span = range(int(first), int(last) + 1)
        size = len(self.span) * (kind == "get")
        request = Request(kind, name, size, query, {k.lower(): v for k, v in self.headers.items()})
        self.server.requests.append(request)
        self.fault = fault = self.server.fault(request)
        if fault in ("hang", "drop"):
            self.close_connection = True
            if fault == "hang":
                self.rfile.read(1)
        elif fault and fault not in ("cut", "whole"):
            self.refuse(*fault if isinstance(fault, tuple) else (fault,))
        else:
            getattr(self, kind)(self.server.root / name, request)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.close_connection |= self.fault == "cut"
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def refuse(self, status, headers=(), code="Refused"):
        # Real stores, too, repeat parts of the request.
        echo = escape(f"{self.path} {self.headers.get('Authorization')}")
        self.reply(status, f"<Error><Code>{code}</Code><M>{echo}</M></Error>".encode(), headers)

    def get(self, path, request):
        server = self.server
        if request.query.get("signature", server.signature) != server.signature:
            return self.refuse(403)
        if not path.is_file():
            return self.refuse(404, code="NoSuchKey")
        etag, size = server.etag_of(path), path.stat().st_size
        if server.obeys_conditions and request.headers.get("if-match", etag) != etag:
            return self.refuse(412)
        headers = {"Last-Modified": formatdate(int(path.stat().st_mtime), usegmt=True)}
        headers |= {"ETag": etag} if etag else {}
        if self.fault == "whole" or "range" not in request.headers:
            return self.reply(200, path.read_bytes(), headers)
        if (start := self.span.start) >= size:
            return self.refuse(416)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(len(self.span))
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        self.reply(206, body, headers)

    def list(self, path, request):
        found = sorted(path.iterdir()) if path.is_dir() else []
        start = int(request.query.get("continuation-token", 0))
        # Some tools store an empty object under a folder's own name.
        entries = [self.listed(request.name, path, 0)] if found and request.name else []
        for each in found[start : start + PAGE]:
            name = request.name + each.name
            folder = f"<CommonPrefixes><Prefix>{escape(name)}/</Prefix></CommonPrefixes>"
            entries.append(
                folder if each.is_dir() else self.listed(name, each, each.stat().st_size)
            )
        if start + PAGE < len(found):
            entries.append(f"<NextContinuationToken>{start + PAGE}</NextContinuationToken>")
        self.reply(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def listed(self, name, path, size):
        when = time.strftime("%Y-%m-%dT%H:%M:%S.250Z", time.gmtime(path.stat().st_mtime))
        etag = self.server.etag_of(path)
        return (
            f"<Contents><Key>{escape(name)}</Key><Size>{size}</Size>"
            f"<LastModified>{when}</LastModified>{etag and f'<ETag>{etag}</ETag>'}</Contents>"
        )

    def commit(self, path, request):
        self.reply(200, json.dumps({"id": "org/repo", "sha": self.server.commit}).encode())

    def tree(self, path, request):
        if not path.is_dir():
            return self.refuse(404, {"X-Error-Code": "EntryNotFound"})
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": str(each.relative_to(self.server.root)),
                "size": each.stat().st_size,
                "oid": "b" * 40,
            }
            for each in path.iterdir()
        ]
        self.reply(200, json.dumps(entries).encode())

    def resolve(self, path, request):
        """The Hub serves small text files itself, and sends readers of others to another host."""
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return self.refuse(401)
        if path.suffix == ".json":
            return self.get(path, request)
        signed = f"{self.server.url(path, 'http')}?signature={self.server.signature}"
        self.reply(302, headers={"Location": signed.replace("127.0.0.1", "localhost")})
