#!/usr/bin/env bash
# Unpacks Debian's kernel from backports, and makes an initramfs that mounts the host's root over 9p.
# The machine gains neither the kernel nor the source of packages. Usage: kernel.sh DIRECTORY
set -euo pipefail

output=${1:?usage: kernel.sh DIRECTORY}
series=6.12
fail() { printf 'cannot fetch the kernel: %s\n' "$*" >&2; exit 1; }

mirror=$(scripts/debian-mirror.sh)
busybox=$PWD/target/busybox
[ -n "$mirror" ] || fail "apt here uses no Debian archive; set DEBIAN_MIRROR to one"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" >"$work/sources.list"
private=(-o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none"
    -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)")

apt-get -qq "${private[@]}" update
package=$(apt-cache "${private[@]}" pkgnames "linux-image-$series." | grep -E '(bpo|deb12)-amd64$' | sort -V | tail -n 1) ||
    fail "bookworm-backports has no Linux $series"
echo "==> lab: fetching $package" >&2
(cd "$work" && apt-get -qq "${private[@]}" download "$package")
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
