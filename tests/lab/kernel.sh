#!/usr/bin/env bash
# Unpacks Debian's kernel from backports, and makes an initramfs that mounts the host's root over 9p.
# The machine does not gain the kernel. Usage: kernel.sh DIRECTORY
set -euo pipefail

output=${1:?usage: kernel.sh DIRECTORY}
series=6.12
busybox=$PWD/target/busybox
source "$(dirname "$0")/backports.sh"

package=$(backports apt-cache pkgnames "linux-image-$series." | grep -E '(bpo|deb12)-amd64$' | sort -V | tail -n 1) ||
    fail "bookworm-backports has no Linux $series"
echo "==> lab: fetching $package" >&2
(cd "$work" && backports apt-get -qq download "$package")
rm -rf "$output"
mkdir -p "$output"
dpkg --extract "$work"/*.deb "$output"
mv "$output"/boot/vmlinuz-* "$output/vmlinuz"
release=${package#linux-image-}
depmod --basedir "$output" "$release"

mkdir -p "$work/initramfs/modules"
cp "$busybox" "$(dirname "$0")/init" "$work/initramfs"
# Numbered in the order of loading. All other modules load on demand, as they do on a user's machine.
number=10
for module in $(modprobe --dirname "$output" --set-version "$release" --show-depends --all 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    "$busybox" xzcat "$module" >"$work/initramfs/modules/$number.ko"
    number=$((number + 1))
done
(cd "$work/initramfs" && find . | "$busybox" cpio -o -H newc) >"$work/archive"
mv "$work/archive" "$output/initramfs"
