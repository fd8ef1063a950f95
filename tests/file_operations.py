"""Runs in a sandbox as root, and does random things to files. Usage: SEED COUNT"""

import mmap
import os
import random
import shutil
import socket
import struct
import sys
from contextlib import suppress

NAMES = [b"a", b"b", b"c", b"\xff\xfe", "文件".encode(), b"two words", b"'\"%+\n", b"n" * 255, b"-", b"..."]
SIZES = [0, 1, 100, 3000, 4096, 70_000, 700_000, 5_000_000]
rng = random.Random(sys.argv[1])


def existing(test: object = os.path.lexists) -> bytes:
    found = [b"/play"]
    for directory, directories, files in os.walk(b"/play"):
        found += [os.path.join(directory, name) for name in directories + files]
    return rng.choice(sorted(path for path in found if test(path)))


def file() -> bytes:
    return existing(lambda path: os.path.isfile(path) and not os.path.islink(path))


def directory() -> bytes:
    return existing(lambda path: os.path.isdir(path) and not os.path.islink(path))


def anything() -> bytes:
    return existing(lambda path: path != b"/play")


def fresh() -> bytes:
    return os.path.join(directory(), rng.choice(NAMES) if rng.random() < 0.6 else b"%d" % rng.randrange(99))


def data() -> bytes:
    size = rng.choice(SIZES)
    return rng.randbytes(size) if rng.random() < 0.7 else b"text " * (size // 5)


def create() -> None:
    with open(fresh(), "xb") as new:
        new.write(data())


def overwrite() -> None:
    with open(path := file(), "r+b") as old:
        old.seek(rng.choice([os.path.getsize(path), rng.randrange(os.path.getsize(path) + 1), 1 << 31]))
        old.write(data())


def write_by_mmap() -> None:
    with open(file(), "r+b") as old, mmap.mmap(old.fileno(), 0) as mapped:
        mapped[rng.randrange(len(mapped))] ^= 0xFF


def overwrite_keeping_the_time() -> None:
    before = os.stat(path := file())
    with open(path, "r+b") as old:
        old.write(rng.randbytes(min(before.st_size, 10)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def shrink_and_grow() -> None:
    size = os.path.getsize(path := file())
    os.truncate(path, rng.randrange(size + 1))
    os.truncate(path, rng.choice([size, os.path.getsize(path), size + 5000]))


def punch_hole() -> None:
    with open(file(), "r+b") as old, mmap.mmap(old.fileno(), 0) as mapped:
        start = rng.randrange(len(mapped)) // 4096 * 4096
        mapped.madvise(mmap.MADV_REMOVE, start, rng.choice([4096, 1 << 20]))


def preallocate() -> None:
    with open(file(), "r+b") as old:
        os.posix_fallocate(old.fileno(), 0, 300_000)


def remove() -> None:
    path = anything()
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def replace_directory() -> None:
    os.rename(path := directory(), fresh())
    os.mkdir(path)


def set_acl() -> None:
    entries = [(1, 7, 0), (2, 5, rng.randrange(70_000)), (4, 5, 0), (8, 1, 33), (16, 7, 0), (32, 0, 0)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    path, kind = rng.choice([(file(), "access"), (directory(), "default")])
    os.setxattr(path, f"system.posix_acl_{kind}", value)


def bind_socket() -> None:
    os.chdir(directory())
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")


OPERATIONS = [
    *[create] * 6,
    *[overwrite, write_by_mmap, lambda: os.mkdir(fresh()), lambda: os.rename(anything(), fresh())] * 3,
    *[overwrite_keeping_the_time, shrink_and_grow, punch_hole, preallocate, remove, remove],
    *[replace_directory, set_acl, bind_socket],
    lambda: os.rename(directory(), fresh()),
    lambda: os.link(file(), fresh()),
    lambda: os.link(file(), fresh()),
    lambda: os.symlink(rng.choice([b"/nowhere", b"../\xff", b"x" * 3000]), fresh()),
    lambda: os.mkfifo(fresh()),
    lambda: os.chown(anything(), rng.randrange(70_000), rng.randrange(9), follow_symlinks=False),
    lambda: os.chmod(file(), rng.choice([0o4755, 0o2750, 0, 0o644])),
    lambda: os.chmod(directory(), rng.choice([0o1777, 0o2775, 0o700])),
    lambda: os.utime(anything(), ns=(0, rng.randrange(-(10**18), 10**18)), follow_symlinks=False),
    lambda: os.setxattr(rng.choice([file, directory])(), b"user." + rng.choice(NAMES[:7]), data()[:2000]),
    lambda: os.removexattr(path := file(), rng.choice(os.listxattr(path))),
    lambda: os.setxattr(file(), "security.capability", struct.pack("<5I", 0x2000001, 1 << 10, 0, 0, 0)),
]

for _ in range(int(sys.argv[2])):
    # Many a choice makes no sense, such as moving a directory into itself.
    with suppress(OSError, IndexError, ValueError):
        rng.choice(OPERATIONS)()
