"""A loopback server that shows a folder as a bucket, a web site and a Hub repository."""

import contextlib
import functools
import json
import re
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.sax.saxutils import escape

from tokenfeed import Corpus

KEY, SECRET, TOKEN = "AKIADUMMYKEY", "dummy-secret", "hf_dummytoken"
PAGE = 1000  # Names in one page of a listing.
_CLOUD_VARIABLE = re.compile(
    "AWS_|AZURE_|MSAL_|MSI_|IDENTITY_|IMDS_|GOOGLE_|GCE_|CLOUDSDK_|SERVICE_ACCOUNT|HF_TOKEN|HF_OIDC"
    "|(?i:(https?|all|no)_proxy)"
)
_HUB_API = re.compile(r"/api/\w+/([^/]+/[^/]+)(?:/(tree|revision)/[^/]+/?(.*))?")
_HUB_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.*)")


def use_no_cloud(environment):
    """Gives every store dummy keys, and points every address at a closed loopback port.

    Without keys, a cloud's library would use the developer's login, or ask a metadata address. The
    proxy catches the addresses that no variable sets. The Hub's client is put offline, so that no
    test downloads a tokenizer.
    """
    for name in filter(_CLOUD_VARIABLE.match, list(environment)):
        del environment[name]
    nowhere = "http://127.0.0.1:9"
    environment.update(
        AWS_ENDPOINT=nowhere,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_CONFIG_FILE="/nonexistent",
        AWS_SHARED_CREDENTIALS_FILE="/nonexistent",
        BOTO_CONFIG="/nonexistent",
        AWS_METADATA_ENDPOINT=nowhere,  # For obstore. The next is for botocore.
        AWS_EC2_METADATA_SERVICE_ENDPOINT=nowhere,
        **{f"AWS_ENDPOINT_URL_{name}": nowhere for name in ("STS", "SSO", "SSO_OIDC", "SIGNIN")},
        AZURE_STORAGE_ENDPOINT=nowhere,
        AZURE_STORAGE_ACCOUNT_NAME="dummy",
        AZURE_STORAGE_ACCOUNT_KEY="ZHVtbXk=",
        AZURE_CONFIG_DIR="/nonexistent",
        AZURE_AUTHORITY_HOST="https://127.0.0.1:9",
        AZURE_POD_IDENTITY_AUTHORITY_HOST=nowhere,
        GOOGLE_BASE_URL=nowhere,
        GOOGLE_SKIP_SIGNATURE="true",
        CLOUDSDK_CONFIG="/nonexistent",
        **{f"GCE_METADATA_{name}": "127.0.0.1:9" for name in ("HOST", "ROOT", "IP")},
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        http_proxy=nowhere,
        https_proxy=nowhere,
        no_proxy="127.0.0.1,localhost",
    )


class Request(NamedTuple):
    kind: str  # "list" or "get"; and on the Hub "commit", "tree" or "resolve".
    name: str  # Of the file or folder, under the root.
    size: int  # The bytes asked for.
    query: dict
    headers: dict


class ObjectServer(ThreadingHTTPServer):
    """`fault(request)` may return a status, a status with headers, "cut", "hang", "drop", or
    "whole" to ignore the range.

    On the Hub, every repository shows the root, unless `repositories` has another folder for it,
    such as a tokenizer's. The files of those in `gated` need `TOKEN`.
    """

    request_queue_size = 512

    def __init__(self, root, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.root = Path(root)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.repositories, self.gated = {}, {"org/repo"}
        self.odd_names = []  # Each listing shows these too. A folder's name ends with a slash.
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
            "az": dict(endpoint=f"{self.endpoint}/account"),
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
        query, path = dict(parse_qsl(url.query)), url.path.removeprefix("/account")
        self.repository = query.get("repository")
        if found := _HUB_API.fullmatch(path):
            self.repository, name = found[1], unquote(found[3] or "")
            kind = "tree" if found[2] == "tree" else "commit"
        elif found := _HUB_FILE.fullmatch(path):
            self.repository, kind, name = found[1], "resolve", unquote(found[2])
        elif "list-type" in query or query.get("comp") == "list":
            kind, name = "list", query.get("prefix", "")
        else:
            kind, name = "get", "/".join(unquote(path).split("/")[2:])
        self.root = Path(self.server.repositories.get(self.repository, self.server.root))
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
            getattr(self, kind)(self.root / name, request)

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
        headers |= {"X-Repo-Commit": server.commit} if self.repository else {}
        if self.fault == "whole" or "range" not in request.headers:
            return self.reply(200, path.read_bytes(), headers)
        if (start := self.span.start) >= size:
            return self.refuse(416)
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(len(self.span))
        if server.etag_of(path) != etag:  # A real store never gives new bytes under an old ETag.
            return self.get(path, request)
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{size}"
        self.reply(206, body, headers)

    def list(self, path, request):
        found = sorted(path.iterdir()) if path.is_dir() else []
        is_azure = "comp" in request.query
        start = int(request.query.get("marker" if is_azure else "continuation-token", 0))
        # Some tools store an empty object under a folder's own name.
        names = [("", path, 0)] if found and request.name else []
        names += [(name, path, 0) for name in self.server.odd_names if found]
        for each in found[start : start + PAGE]:
            names.append((each.name + "/" * each.is_dir(), each, each.stat().st_size))
        write = functools.partial(self.azure_listing, request.name) if is_azure else self.s3_listing
        entries = [(escape(request.name + n), n.endswith("/"), *more) for n, *more in names]
        text = write(entries, start + PAGE if start + PAGE < len(found) else "")
        self.reply(200, text.encode(), {"Content-Type": "application/xml"})

    def s3_listing(self, entries, next_start):
        parts = []
        for name, is_folder, path, size in entries:
            when = time.strftime("%Y-%m-%dT%H:%M:%S.250Z", time.gmtime(path.stat().st_mtime))
            etag = self.server.etag_of(path)
            parts.append(
                f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
                if is_folder
                else f"<Contents><Key>{name}</Key><Size>{size}</Size>"
                f"<LastModified>{when}</LastModified>{etag and f'<ETag>{etag}</ETag>'}</Contents>"
            )
        if next_start:
            parts.append("<IsTruncated>true</IsTruncated>")
            parts.append(f"<NextContinuationToken>{next_start}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"

    def azure_listing(self, prefix, entries, next_start):
        blobs = "".join(
            f"<BlobPrefix><Name>{name}</Name></BlobPrefix>"
            if is_folder
            else f"<Blob><Name>{name}</Name><Properties><Content-Length>{size}</Content-Length>"
            f"<Last-Modified>{formatdate(int(path.stat().st_mtime), usegmt=True)}</Last-Modified>"
            f"<Etag>{self.server.etag_of(path)}</Etag><Content-Type>a/b</Content-Type>"
            "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name, is_folder, path, size in entries
        )
        more = next_start and f"<NextMarker>{next_start}</NextMarker>"
        # Azure's library asks for the next page with the prefix that the last one repeats.
        body = (
            f"<Prefix>{escape(prefix)}</Prefix><Delimiter>/</Delimiter><Blobs>{blobs}</Blobs>{more}"
        )
        return f"<EnumerationResults>{body}</EnumerationResults>"

    def commit(self, path, request):
        self.reply(200, json.dumps({"id": self.repository, "sha": self.server.commit}).encode())

    def tree(self, path, request):
        if not path.is_dir():
            return self.refuse(404, {"X-Error-Code": "EntryNotFound"})
        is_recursive = request.query.get("recursive", "").lower() == "true"
        found = sorted(path.rglob("*") if is_recursive else path.iterdir())
        stop = (start := int(request.query.get("cursor", 0))) + PAGE
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": str(each.relative_to(self.root)),
                "size": each.stat().st_size,
                "oid": f"{each.stat().st_mtime_ns:020x}{each.stat().st_size:020x}",
            }
            for each in found[start:stop]
        ]
        query = urlencode(request.query | {"cursor": stop})
        link = f'<{self.server.endpoint}{urlsplit(self.path).path}?{query}>; rel="next"'
        self.reply(200, json.dumps(entries).encode(), {"Link": link} if found[stop:] else {})

    def resolve(self, path, request):
        """The Hub serves small text files itself, and sends readers of others to another host."""
        server = self.server
        is_known = request.headers.get("authorization") == f"Bearer {TOKEN}"
        if self.repository in server.gated and not is_known:
            return self.refuse(401)
        headers = {"X-Repo-Commit": server.commit}
        if not path.is_file():
            return self.refuse(404, headers | {"X-Error-Code": "EntryNotFound"})
        if path.suffix in (".json", ".txt", ".jinja"):
            return self.get(path, request)
        query = urlencode({"signature": server.signature, "repository": self.repository})
        host = server.endpoint.replace("127.0.0.1", "localhost")
        headers |= {"X-Linked-ETag": server.etag_of(path), "X-Linked-Size": path.stat().st_size}
        self.reply(302, b"", headers | {"Location": f"{host}/bucket/{quote(request.name)}?{query}"})
