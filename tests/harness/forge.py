"""Objects of a store that no server would write, made from docs/store-format.md alone."""

import json
import os
import stat
from typing import Any

from blake3 import blake3


def record(body: Any, version: int = 1) -> bytes:
    text = json.dumps(body).encode() + b"\n"
    return f"hibernal {version} {blake3(text).hexdigest()}\n".encode() + text


def parse_record(data: bytes) -> Any:
    return json.loads(data.partition(b"\n")[2])


def numbers(*values: int) -> bytes:
    data = bytearray()
    for value in values:
        while value > 127:
            data.append(value & 127 | 128)
            value >>= 7
        data.append(value)
    return bytes(data)


def sized(data: bytes) -> bytes:
    return numbers(len(data)) + data


class Forge:
    """One pack with one tree, whose top directory is file 1."""

    def __init__(self) -> None:
        # The last bit says that it is not encrypted.
        self.id, self.pack = os.urandom(15).hex() + "00", b"hibpack1"
        self.entries: dict[tuple[int, int, bytes], bytes] = {}
        self.file(1, stat.S_IFDIR | 0o755)

    def _blob(self, data: bytes) -> dict[str, Any]:
        offset, self.pack = len(self.pack), self.pack + data
        place = {"pack": self.id, "offset": offset, "length": len(data), "size": len(data)}
        return {"hash": blake3(data).hexdigest()} | place

    def file(self, file: int, mode: int, data: bytes = b"", target: bytes = b"", uid: int = 0) -> int:
        facts = numbers(mode, uid, 0, 1, len(data), 0, 0) + sized(target)
        self.entries[file, 0, b""] = numbers(file, 0, 0) + facts
        if data:
            blob = self._blob(data)
            place = bytes.fromhex(blob["hash"] + self.id) + numbers(blob["offset"], len(data), len(data))
            self.entries[file, 3, b""] = numbers(file, 3, 0, 3) + place + bytes(8)
        return file

    def xattr(self, file: int, name: bytes, value: bytes) -> None:
        self.entries[file, 1, name] = numbers(file, 1) + sized(name) + numbers(1) + sized(value)

    def name(self, directory: int, name: bytes, file: int) -> None:
        self.entries[directory, 2, name] = numbers(directory, 2) + sized(name) + numbers(2, file)

    def tree(self) -> dict[str, Any]:
        leaf = numbers(0, len(self.entries)) + b"".join(entry for _, entry in sorted(self.entries.items()))
        return {"root": self._blob(leaf), "top": 1, "bytes": len(self.pack)}
