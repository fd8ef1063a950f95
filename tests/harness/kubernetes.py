"""A real Kubernetes in this network namespace: its API server alone, or with machines that run pods."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from . import ROOT, free_port, kernel, sh, until
from .web import Authority

UNPACKED = ROOT / "target/containerd/usr"
PROGRAMS = ROOT / "target/kubernetes/bin"
#: This namespace, as machines and pods reach it.
GATEWAY = "10.200.0.1"
SERVICES = "10.96.0.0/16"


class ControlPlane:
    def __init__(self, directory: Path, address: str = "127.0.0.1") -> None:
        directory.mkdir()
        self.directory, self.address, self.port = directory, address, free_port()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.authority = Authority(directory / "authority")
        certificate, key = self.authority.issue("api", address, "10.96.0.1")
        self.admin = self.authority.issue_client("admin", "system:masters")
        self.config = self.config_for(self.port)

        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        urls = [
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        ]
        self.spawn("etcd", f"--data-dir={directory}/etcd", "--unsafe-no-fsync", *urls)
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={address}",
            f"--advertise-address={GATEWAY}",
            f"--secure-port={self.port}",
            f"--service-cluster-ip-range={SERVICES}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--client-ca-file={self.authority.certificate}",
            f"--kubelet-client-certificate={self.admin[0]}",
            f"--kubelet-client-key={self.admin[1]}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.test",
            "--authorization-mode=RBAC",
            "--allow-privileged",
        )
        self.signing_key = key
        until(lambda: self.kubectl("get", "namespace", "default", check=False), 180)

    def config_for(self, port: int) -> Path:
        """An administrator's, who reaches the API server at that port."""
        cluster = {
            "server": f"https://{self.address}:{port}",
            "certificate-authority": str(self.authority.certificate),
        }
        user = {"client-certificate": str(self.admin[0]), "client-key": str(self.admin[1])}
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
        }
        (path := self.directory / f"config-{port}").touch(0o600)
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        return path

    def spawn(self, program: str, *flags: str) -> None:
        with (self.directory / f"{program}.log").open("ab") as log:
            self.processes.append(subprocess.Popen([PROGRAMS / program, *flags], stdout=log, stderr=log))

    def run(self, program: str, *arguments: str, input: str = "", check: bool = True) -> str:
        env = {"KUBECONFIG": str(self.config), "HOME": str(self.directory), "PATH": os.environ["PATH"]}
        done = subprocess.run(
            [PROGRAMS / program, *arguments], env=env, input=input, capture_output=True, text=True
        )
        if check and done.returncode != 0:
            raise RuntimeError(f"{program} {' '.join(arguments)}: {done.stderr}")
        return done.stdout

    def kubectl(self, *arguments: str, input: str = "", check: bool = True) -> str:
        return self.run("kubectl", *arguments, input=input, check=check)

    def get(self, *what: str) -> dict[str, Any]:
        return dict(json.loads(self.kubectl("get", *what, "--output=json")))

    def apply(self, *objects: dict[str, Any]) -> None:
        self.kubectl("apply", "-f-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


class Machine:
    """Namespaces with containerd, a kubelet and kube-proxy. Each has one local volume."""

    def __init__(self, lab: "Lab", number: int) -> None:
        self.lab, self.number, self.name = lab, number, f"machine{number}"
        self.address, self.home = f"10.200.0.1{number}", lab.directory / self.name
        self.owner = f"lab-{os.urandom(4).hex()}"
        self.volume = self.home / "volume"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self.volume.mkdir(parents=True, exist_ok=True)
        env = {
            "PATH": f"{PROGRAMS}:{UNPACKED}/bin:{UNPACKED}/sbin:/usr/sbin:/usr/bin",
            "PLUGINS": f"{ROOT}/target/containerd/usr/lib/cni",
            "KUBECONFIG": str(self.lab.config),
            "AUTHORITY": str(self.lab.authority.certificate),
            "IMAGES": " ".join(f"{name}={path}" for name, path in self.lab.images.items()),
        }
        command = [f"{ROOT}/tests/lab/machine.sh", str(self.home), str(self.number), f"hibernal-{self.owner}"]
        with (self.home / "log").open("ab") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def cut(self, is_cut: bool = True) -> None:
        sh(f"ip link set {self.name} {'nomaster' if is_cut else 'master lab'}")

    def kill(self) -> None:
        """As if its power had gone: nothing that it was running gets to say so."""
        if self.process:
            self.cut()
            kernel.remove_cgroups(self.owner)
            self.process.wait()
            sh(f"ip link delete {self.name} 2>/dev/null || true")
            self.process = None

    def lose_volume(self) -> None:
        shutil.rmtree(self.volume)


class Lab(ControlPlane):
    def __init__(self, directory: Path, image: Path) -> None:
        sh(f"ip link add lab type bridge; ip address add {GATEWAY}/24 dev lab; ip link set lab up")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        super().__init__(directory, GATEWAY)
        self.images = {"localhost/hibernal": image, "localhost/busybox": self._make_busybox()}
        self.machines = [Machine(self, number) for number in (1, 2)]
        for machine in self.machines:
            machine.start()
            sh(f"ip route add 10.244.{machine.number}.0/24 via {machine.address}")
        self.enter_at(self.machines[0])
        alone = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        self.spawn("kube-scheduler", *alone)
        self.spawn(
            "kube-controller-manager",
            *alone,
            f"--root-ca-file={self.authority.certificate}",
            f"--service-account-private-key-file={self.signing_key}",
            f"--flex-volume-plugin-dir={directory}/flex",
        )
        self.apply(*(self.volume(it.name, it, it.volume) for it in self.machines))

    def _make_busybox(self) -> Path:
        """It sleeps unless it is told otherwise, so it also holds a pod's namespaces."""
        sh(f"""cd {self.directory}; mkdir -p root/bin; cp {ROOT}/target/busybox root/bin
            for name in sh sleep echo; do ln -s busybox root/bin/$name; done
            umoci init --layout oci; umoci new --image oci:1; umoci insert --image oci:1 root /
            umoci config --image oci:1 --config.cmd /bin/sleep --config.cmd 1000d
            tar -C oci -cf busybox.tar .""")
        return self.directory / "busybox.tar"

    @staticmethod
    def volume(name: str, machine: Machine, path: Path, kind: str = "local") -> dict[str, Any]:
        there = {"key": "kubernetes.io/hostname", "operator": "In", "values": [machine.name]}
        spec = {
            "storageClassName": kind,
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [there]}]}},
        }
        return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}

    def enter_at(self, machine: Machine) -> None:
        """This namespace reaches Services through that machine's kube-proxy."""
        sh(f"ip route replace {SERVICES} via {machine.address}")

    def close(self) -> None:
        for machine in self.machines:
            machine.kill()
        super().close()
        sh("ip link delete lab")
