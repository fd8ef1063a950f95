"""Images made member by member, as archives and in a real registry."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from . import ROOT, until

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
REGISTRY = "127.0.0.1:5000"
USER, PASSWORD = "reader", "open sesame"
PASSWORD_HASH = "$2b$04$8QViE.1ph8CQlo3hGk2WO.qcx0WRBoDh3yjaf0R2LJOZTz3ZHVKMq"
Member = tuple[tarfile.TarInfo, bytes]


def member(name: str, data: bytes = b"", **facts: Any) -> Member:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in facts.items():
        setattr(info, key, value)
    return info, data


def directory(name: str, mode: int = 0o755, **facts: Any) -> Member:
    return member(name, type=tarfile.DIRTYPE, mode=mode, **facts)


def symlink(name: str, target: str) -> Member:
    return member(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name: str, target: str) -> Member:
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*members: Member) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def tar_of(root: Path) -> bytes:
    return subprocess.run(["tar", "-C", root, "-c", "."], check=True, capture_output=True).stdout


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def describe(data: bytes, kind: str) -> dict[str, Any]:
    return {"mediaType": kind, "digest": digest(data), "size": len(data)}


@dataclass
class Image:
    layers: list[bytes]
    settings: dict[str, Any] = field(default_factory=dict)
    architecture: str = ARCHITECTURE

    def config(self) -> bytes:
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]}
        whole = {"os": "linux", "architecture": self.architecture, "config": self.settings, "rootfs": rootfs}
        return json.dumps(whole).encode()

    def blobs(self) -> list[bytes]:
        """The layers, the configuration, and last the manifest."""
        layers = [gzip.compress(layer, 1, mtime=0) for layer in self.layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe(self.config(), "application/vnd.oci.image.config.v1+json"),
            "layers": [describe(layer, "application/vnd.oci.image.layer.v1.tar+gzip") for layer in layers],
        }
        return [*layers, self.config(), json.dumps(manifest).encode()]

    def layout(self) -> list[Member]:
        blobs = self.blobs()
        index = {"schemaVersion": 2, "manifests": [describe(blobs[-1], MANIFEST)]}
        return [
            *(member(f"blobs/{digest(blob).replace(':', '/')}", blob) for blob in blobs),
            member("index.json", json.dumps(index).encode()),
            member("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
        ]

    def saved(self) -> list[Member]:
        """As `docker save` has long written it."""
        layers = [member(f"{number}/layer.tar", layer) for number, layer in enumerate(self.layers)]
        config = f"{digest(self.config()).removeprefix('sha256:')}.json"
        manifest = [{"Config": config, "RepoTags": None, "Layers": [info.name for info, _ in layers]}]
        return [
            *layers,
            member(config, self.config()),
            member("manifest.json", json.dumps(manifest).encode()),
        ]


class Registry:
    """Debian's docker-registry, which wants a password."""

    def __init__(self, home: Path) -> None:
        home.mkdir()
        self.home = home
        (home / "passwords").write_text(f"{USER}:{PASSWORD_HASH}\n")
        settings = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(home)}},
            "http": {"addr": REGISTRY},
            "auth": {"htpasswd": {"realm": "tests", "path": str(home / "passwords")}},
        }
        (home / "settings").write_text(json.dumps(settings))
        with (home / "log").open("w") as log:
            command = [ROOT / "target/registry", "serve", home / "settings"]
            self.process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        self.http = httpx.Client(base_url=f"http://{REGISTRY}/v2/", auth=(USER, PASSWORD))
        until(self._is_up)

    def _is_up(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("").is_success
        return False

    def push(self, name: str, *images: Image) -> str:
        """Puts them in one index, and returns its reference."""
        manifests = []
        for image in images:
            *blobs, manifest = image.blobs()
            for blob in blobs:
                place = self.http.post(f"{name}/blobs/uploads/").headers["Location"]
                self.http.put(f"{place}&digest={digest(blob)}", content=blob).raise_for_status()
            self._put(name, digest(manifest), manifest, MANIFEST)
            platform = {"os": "linux", "architecture": image.architecture}
            manifests.append(describe(manifest, MANIFEST) | {"platform": platform})
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests}
        self._put(name, "1.0", json.dumps(index).encode(), INDEX)
        return f"{REGISTRY}/{name}:1.0"

    def _put(self, name: str, tag: str, content: bytes, kind: str) -> None:
        self.http.put(
            f"{name}/manifests/{tag}", content=content, headers={"Content-Type": kind}
        ).raise_for_status()

    def stored(self, blob: bytes) -> Path:
        hash = digest(blob).removeprefix("sha256:")
        return self.home / "docker/registry/v2/blobs/sha256" / hash[:2] / hash / "data"

    def downloads(self, blob: bytes) -> int:
        return (self.home / "log").read_text().count(f'/blobs/{digest(blob)} HTTP/1.1" 200')

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
