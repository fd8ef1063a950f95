#!/usr/bin/env bash
# One machine of the lab's Kubernetes, in namespaces and a cgroup of its own. It changes nothing outside them but for
# its link to the bridge "lab". harness/kubernetes.py runs it. Usage: machine.sh HOME NUMBER CGROUP
set -euo pipefail

home=$1 number=$2 cgroup=$3 name=machine$2
[ -e /sys/fs/cgroup/cgroup.controllers ] && hierarchies=(.) ||
    mapfile -t hierarchies < <(findmnt --raw --noheadings --types cgroup --output TARGET | sed 's,.*/,,' | sort -u)

enter() {
    for hierarchy in "${hierarchies[@]}"; do
        local directory=/sys/fs/cgroup/$hierarchy/$1
        mkdir -p "$directory"
        if [ "$hierarchy" = cpuset ]; then
            for file in cpuset.cpus cpuset.mems; do cat "$directory/../$file" >"$directory/$file"; done
        fi
        echo $$ >"$directory/cgroup.procs"
    done
}

if [ $$ != 1 ]; then
    enter "$cgroup"
    exec 3</proc/self/ns/net
    exec unshare --net --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc "$0" "$@"
fi

hostname "$name"
exec 4</proc/self/ns/net
nsenter --net=/proc/self/fd/3 sh -ec "ip link add $name type veth peer name eth0 netns /proc/self/fd/4; ip link set $name master lab up"
exec 3<&- 4<&-
ip -batch - <<END
link set lo up
link set eth0 up
address add 10.200.0.1$number/24 dev eth0
route add default via 10.200.0.1
route add 10.244.$((3 - number)).0/24 via 10.200.0.1$((3 - number))
END

# Its own /var/lib, /var/log and /run, and its cgroup as the root.
mkdir -p "$home"/{lib,logs,networks,sysctls}
mount --bind "$home/lib" /var/lib
mount --bind "$home/logs" /var/log
mount -t tmpfs tmpfs /run
mounts=$(findmnt --raw --noheadings --types cgroup --output TARGET,FS-OPTIONS | sort -u || true)
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
if [ "${hierarchies[0]}" = . ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r target options; do
        mkdir -p "$target"
        [[ $options != *name=* ]] || options=none,$(grep -o 'name=[^,]*' <<<"$options")
        mount -t cgroup -o "$options" cgroup "$target"
    done <<<"$mounts"
fi
enter system

# A kubelet insists on these values, which are the whole host's. It is shown them, and told to write none.
for pair in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    setting=${pair%=*}
    echo "${pair#*=}" >"$home/sysctls/${setting##*/}"
    mount --bind -o ro "$home/sysctls/${setting##*/}" "/proc/sys/$setting"
done
mount --make-rshared /
sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1

cat >"$home/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$PLUGINS", conf_dir = "$home/networks"}
END
cat >"$home/networks/lab.conflist" <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
 "ipam": {"type": "host-local", "subnet": "10.244.$number.0/24"}}]}
END
cat >"$home/kubelet.json" <<END
{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
 "authentication": {"x509": {"clientCAFile": "$AUTHORITY"}}, "cgroupDriver": "cgroupfs", "failCgroupV1": false,
 "failSwapOn": false, "protectKernelDefaults": true, "oomScoreAdj": 0, "resolvConf": "", "volumePluginDir": "/var/lib/flex",
 "imageGCHighThresholdPercent": 100, "evictionHard": {"memory.available": "100Mi"}}
END

containerd --config "$home/containerd.toml" &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
if [ ! -e "$home/has-images" ]; then
    for image in $IMAGES; do ctr --namespace k8s.io images import --base-name "${image%%=*}" "${image#*=}"; done
    touch "$home/has-images"
fi
kubelet --config "$home/kubelet.json" --kubeconfig "$KUBECONFIG" --node-ip "10.200.0.1$number" &
# With these zeros it sets nothing that is the whole host's.
kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 &
wait
