"""Starts SeaweedFS, an S3 server, on loopback. The benchmarks use it too."""

import contextlib
import importlib
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[2] / "build"
BUCKET, REGION = "tokens", "us-east-1"
# Every client must be given these. One that has no keys asks a cloud's metadata service for some.
KEY_ID, SECRET = "dummy", "dummysecret"

_START_SECONDS = 90


def endpoint(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def s3_options(port: int) -> dict[str, Any]:
    """For obstore's S3Store, and so also tokenfeed's `storage_options`."""
    return {
        "endpoint": endpoint(port),
        "region": REGION,
        "access_key_id": KEY_ID,
        "secret_access_key": SECRET,
        "client_options": {"allow_http": True},
    }


def boto3_options(port: int) -> dict[str, Any]:
    return {
        "endpoint_url": endpoint(port),
        "region_name": REGION,
        "aws_access_key_id": KEY_ID,
        "aws_secret_access_key": SECRET,
    }


def s3_store(port: int) -> Any:
    return importlib.import_module("obstore.store").S3Store(BUCKET, **s3_options(port))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(command: Sequence[str], port: int, folder: Path) -> Iterator[None]:
    """Runs a server in `folder` for the length of the block, which starts once `port` is open."""
    log = folder / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=folder, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield
    finally:
        server.kill()  # Its data is thrown away, so there is no need to wait for a clean stop.
        server.wait()


def weed() -> str:
    """The path of SeaweedFS's program."""
    if found := shutil.which("weed") or shutil.which("weed", path=BUILD / "seaweedfs" / "bin"):
        return found
    raise FileNotFoundError("SeaweedFS is missing. Put `weed` on PATH, or run `make seaweedfs`.")


@contextlib.contextmanager
def seaweedfs(folder: Path) -> Iterator[int]:
    """Gives the port of a server that keeps its data in `folder`, and has an empty `BUCKET`."""
    user = {
        "name": "tokenfeed",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.{kind}" for part in parts for kind in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.peers": "none",  # Or else it waits for other masters before the first write.
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 30,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [weed(), "server", *(f"-{name}={value}" for name, value in options.items())]
    port = ports["s3.port"]
    with serving(command, port, folder):
        client = importlib.import_module("boto3").client("s3", **boto3_options(port))
        client.create_bucket(Bucket=BUCKET)
        yield port
