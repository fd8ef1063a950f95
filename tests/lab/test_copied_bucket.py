"""Runs against MinIO alone."""

import subprocess

from harness.hosts import Hosts, survey
from harness.interpreter import Python
from harness.s3 import PASSWORD, TOOLS, USER, Bucket, Minio


def test_recovery_works_from_a_bucket_that_rclone_has_copied(hosts: Hosts) -> None:
    assert isinstance(hosts.backend, Minio)
    box = (old := hosts.first()).create()
    (python := Python(box))("x = 7")
    box.out("rm -r /play/a; seq 100000 >/file")
    before = survey(box, "/play", "/file")
    box.pause("hibernated")
    old.settle()

    copy, endpoint = Bucket(hosts.backend), f"http://127.0.0.1:{hosts.backend.port}"
    remote = f":s3,provider=Minio,endpoint='{endpoint}',access_key_id={USER},secret_access_key={PASSWORD}:"
    command = ["copy", "--config=", f"{remote}{hosts.bucket.name}", f"{remote}{copy.name}/backup"]
    subprocess.run([str(TOOLS / "rclone"), *command], env={}, check=True)
    (new := hosts.empty(store=f"{copy.url}/backup")).cli("recover")
    assert python.within(box := new.adopt(box))("x") == 7 and survey(box, "/play", "/file") == before
    assert old.store()["standing"] == "owner"
