"""Runs in a sandbox, and prints all that can be seen of the files in the directories given, or in all."""

import json
import os
import stat
import sys
import zlib
from contextlib import suppress
from typing import Any


def content(path: bytes) -> list[tuple[int, int]]:
    """The checksum of each block that is not all zeros."""
    sums, at = [], 0
    with open(path, "rb", buffering=0) as file, suppress(OSError):
        while True:
            at = os.lseek(file.fileno(), at, os.SEEK_DATA) >> 16 << 16
            if (block := os.pread(file.fileno(), 1 << 16, at)).strip(b"\0"):
                sums.append((at, zlib.crc32(block)))
            at += 1 << 16
    return sums


found: dict[str, Any] = {}
first_names: dict[int, str] = {}
pending = [os.fsencode(top) for top in sys.argv[1:]] or [b"/"]
while pending:
    facts, name = os.lstat(path := pending.pop()), repr(path)
    xattrs = os.listxattr(path, follow_symlinks=False)
    found[name] = [oct(facts.st_mode), facts.st_uid, facts.st_gid, facts.st_mtime_ns]
    found[name].append({key: os.getxattr(path, key, follow_symlinks=False).hex() for key in xattrs})
    if stat.S_ISDIR(facts.st_mode):
        pending += sorted(
            {os.path.join(path, inside) for inside in os.listdir(path)} - {b"/dev", b"/proc", b"/sys"}
        )
    elif stat.S_ISLNK(facts.st_mode):
        found[name].append(repr(os.readlink(path)))
    elif stat.S_ISREG(facts.st_mode):
        found[name] += [facts.st_size, content(path), first_names.setdefault(facts.st_ino, name)]
print(json.dumps(found))
