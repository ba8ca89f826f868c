import argparse
import os
import tempfile
from pathlib import Path

from remote import costs, data, peers, servers
from remote.process import keep_to_loopback, silence_peers
from remote.proxy import DELAY_MS, proxy_to
from remote.race import race
from report import Report

_PARTS = ("race", "fetching", "opening", "waiting")


def _fill_bucket(parts: list[str], port: int, folder: Path) -> None:
    writers = {"llmc": data.write_llmc}
    if "race" in parts:
        writers |= {"litdata": peers.write_litdata, "mosaic": peers.write_mosaic}
    if "opening" in parts:
        writers |= {"many": data.write_many_shards}
    tokens = data.text()
    for prefix, write in writers.items():
        (folder / prefix).mkdir()
        write(folder / prefix, tokens)
        data.move_to_bucket(folder / prefix, port)
    os.sync()  # Now, so that it slows no contender.


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures training from an S3 server.")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)}; by default all")
    parts = parser.parse_args().parts or list(_PARTS)
    if unknown := set(parts) - set(_PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    keep_to_loopback()
    silence_peers()

    report = Report()
    servers.BUILD.mkdir(exist_ok=True)
    # Not in /tmp, which may be memory and so would hide what the peers write to disk.
    with tempfile.TemporaryDirectory(dir=servers.BUILD) as name:
        folder = Path(name)
        with servers.seaweedfs(folder) as port, proxy_to(port, folder) as proxy:
            print(f"{data.NUM_TOKENS:,} tokens in SeaweedFS, {DELAY_MS} ms away", flush=True)
            _fill_bucket(parts, port, folder)
            if "race" in parts:
                race(report, proxy.port, folder)
            for part in (costs.fetching, costs.opening, costs.waiting):
                if part.__name__ in parts:
                    part(report, proxy, folder)
    report.finish()


main()
