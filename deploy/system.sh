#!/usr/bin/env bash
# Builds the Debian system of the container image, as a tar. Needs root. Usage: system.sh OUTPUT.tar
set -euo pipefail

output=${1:?usage: system.sh OUTPUT.tar}
here=$(dirname "$0")
# The programs are linked against this machine's libraries, so the image has the same release.
# shellcheck disable=SC1091
read -r system suite < <(. /etc/os-release && echo "$ID $VERSION_CODENAME")
[ "$system" = debian ] || { echo "the image has to be built on Debian, and this is $system" >&2; exit 1; }

# What debootstrap mounts must end with this script, however it ends.
if [ -z "${SYSTEM_UNSHARED:-}" ]; then
    SYSTEM_UNSHARED=1 exec unshare --mount bash "$0" "$@"
fi

mapfile -t libraries < <(readelf --dynamic "$here/../target/criu" | sed -n 's/.*NEEDED.*\[\(.*\)\]/*\/\1/p')
packages=(btrfs-progs ca-certificates debian-archive-keyring debootstrap fuse3 mount nftables rclone)
mapfile -t -O ${#packages[@]} packages < <(dpkg-query --search "${libraries[@]}" | cut -d : -f 1 | grep -v -e -dev -e lib32 -e i386 | sort -u)

root=$(mktemp -d "$output.root.XXXXXX")
trap 'rm -rf --one-file-system "$root" "$output.part"' EXIT
chmod 755 "$root"
echo "==> image: bootstrapping Debian $suite" >&2
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
printf '%s\n' force-unsafe-io 'path-exclude=/usr/share/locale/*' 'path-exclude=/usr/share/man/*' >"$root/etc/dpkg/dpkg.cfg.d/slim"
mirror=$("$here/../scripts/debian-mirror.sh")
debootstrap --variant=minbase --include="$(IFS=,; echo "${packages[*]}")" "$suite" "$root" ${mirror:+"$mirror"} >/dev/null
# Nothing of the machine that built it.
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/var/log/* "$root"/etc/{hostname,resolv.conf,apt/sources.list}
tar --create --file "$output.part" --directory "$root" --exclude './dev/*' .
mv "$output.part" "$output"
