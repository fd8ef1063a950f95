#!/usr/bin/env bash
# Runs the reboot test, and then the tests in selection.txt or those given, on a stock kernel in QEMU.
# Usage: scripts/isolated.sh tests/lab/run.sh [PYTEST ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/../.."

lab=target/lab
python=target/venv/bin/python
step() { printf '==> lab: %s (%d s)\n' "$*" $SECONDS >&2; }
fail() { printf 'the lab failed: %s\n' "$*" >&2; exit 1; }

[ -n "${ISOLATED:-}" ] || fail "it mounts a disk; run it through scripts/isolated.sh"
[[ $PWD != /var/tmp/* ]] || fail "the VM has a disk of its own at /var/tmp, which would hide this checkout"
work=$(mktemp -d "$PWD/$lab/run.XXXXXX")
# Lazily, as an interrupted server may still hold the disk.
trap 'umount --quiet --lazy "$work/disk" || true; rm -rf --one-file-system "$work"' EXIT

# Does at the host's speed whatever need not happen in the VM, where this disk is /var/tmp.
prepare_disk() {
    local disk=$work/disk
    mkdir "$disk"
    mkfs.ext4 -q -E lazy_journal_init "$disk.img" 32G >/dev/null
    mount -o loop,noinit_itable "$disk.img" "$disk"
    if [ $# -gt 0 ]; then printf '%s\n' "$@"; else grep '^[^#]' tests/lab/selection.txt; fi >"$disk/selection"
    # This compiles every module that the tests import, and finds a wrong name in the selection early.
    PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$disk/bytecode \
        $python -m pytest --collect-only "@$disk/selection" >"$work/collected" || fail "$(cat "$work/collected")"
    PYTHONPATH=tests $python tests/lab/prepare.py "$disk/data"
    umount "$disk"
}

boot() {
    local stage=$1 log=$lab/$1.log
    # Without norandmaps, QEMU translates a program anew each time it starts, as its addresses differ.
    local speed='norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests'
    # Measuring the emulated clock can hang the boot. It ticks as the host's does.
    local clock
    clock=$(awk '/^cpu MHz/ { printf "tsc=reliable tsc_early_khz=%d", $4 * 1000; exit }' /proc/cpuinfo)
    # With a thread for each CPU, one can run a stale int3 while the kernel patches itself, which is a panic.
    timeout --foreground 30m qemu-system-x86_64 -nodefaults -no-user-config -display none -nic none -no-reboot \
        -machine q35 -accel tcg,thread=single -cpu Nehalem -smp 2 -m 3G \
        -kernel $lab/kernel/vmlinuz -initrd $lab/kernel/initramfs \
        -append "console=ttyS0 loglevel=5 oops=panic panic=-1 cgroup_no_v1=all $speed $clock checkout=\"$PWD\" stage=$stage BUILD=${BUILD:-debug}" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -drive "file=$work/disk.img,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
        -serial "file:$log" -serial stdio </dev/null || fail "QEMU failed or ran out of time; see $log"
    grep -q "lab: $stage passed" "$log" || fail "$stage did not pass. $log ends with:"$'\n'"$(tail -n 15 "$log")"
}

step "1/3 preparing the disk"
prepare_disk "$@"
step "2/3 booting"
boot before-reboot
step "3/3 booting again"
boot after-reboot
step "passed"
