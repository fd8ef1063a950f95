#!/bin/bash
# PID 1 of the VM: sets the machine up as systemd would, runs one stage of the tests, and reboots.
# The kernel's command line sets $checkout, $stage and $BUILD.
# shellcheck disable=SC2154
set -euo pipefail
exec </dev/null >/dev/ttyS1 2>&1
trap 'target/busybox reboot -f' EXIT
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8 TERM=dumb
cd "$checkout"

mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 -o nosuid,nodev,noexec,nsdelegate,memory_recursiveprot cgroup2 /sys/fs/cgroup
mkdir -p /dev/pts /dev/shm /lib/modules
mount -t devpts -o gid=5,mode=620 devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
ln -s /proc/self/fd /dev/fd
mount --bind target/lab/kernel/lib/modules /lib/modules
# What udev would load, or make a device node for.
modprobe --all virtio_blk loop tun
mount -t ext4 /dev/vda /var/tmp
mount --make-rshared /
# The host's may be a link into /run.
rm -f /etc/resolv.conf
echo 'nameserver 127.0.0.53' >/etc/resolv.conf
ip link set lo up
echo "Linux $(uname -r), cgroup v2 with $(cat /sys/fs/cgroup/cgroup.controllers)"

export PREPARED_DATA=/var/tmp/data PYTHONPYCACHEPREFIX=/var/tmp/bytecode
# The reboot test goes without conftest.py, whose imports are slow here.
export PYTHONPATH=tests
pytest=(target/venv/bin/python -m pytest --color=no)
case $stage in
before-reboot)
    # Not in namespaces of its own, whose end would take the server and the sandboxes with it.
    "${pytest[@]}" --noconftest tests/lab/reboot.py::test_sandboxes_are_left_in_every_state
    ;;
after-reboot)
    "${pytest[@]}" --noconftest tests/lab/reboot.py::test_sandboxes_outlive_a_real_reboot
    scripts/isolated.sh "${pytest[@]}" @/var/tmp/selection
    ;;
esac
echo "lab: $stage passed" >/dev/console
