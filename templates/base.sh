#!/usr/bin/env bash
# Builds the `base` template as a tar of a Debian root directory. Needs root and debootstrap.
# Usage: base.sh OUTPUT.tar
set -euo pipefail

output=${1:?usage: base.sh OUTPUT.tar}
suite=bookworm
packages=(
    curl git iproute2 less ncurses-term nodejs npm openssh-client procps
    python-is-python3 python3 python3-pip python3-venv sudo unzip xz-utils
)

step() { printf '==> base: %s\n' "$*" >&2; }
fail() { printf 'cannot build the base template: %s\n' "$*" >&2; exit 1; }

[ "$(id -u)" = 0 ] || fail "it needs root; run it with sudo"
command -v debootstrap >/dev/null || fail "debootstrap is missing; install the package of that name"

# The mounts made below must end with this script, however it ends.
if [ -z "${BASE_UNSHARED:-}" ]; then
    BASE_UNSHARED=1 exec unshare --mount bash "$0" "$@"
fi

# Where the machine's apt names no Debian archive by URL, debootstrap picks its own default.
# shellcheck disable=SC2016
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | grep -m 1 ^http || true)}

root=$(mktemp -d "$output.root.XXXXXX")
trap 'umount "$root/proc" 2>/dev/null || true; rm -rf --one-file-system "$root" "$output.part"' EXIT
chmod 755 "$root"
inside() {
    chroot "$root" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8 \
        ${http_proxy:+"http_proxy=$http_proxy"} ${https_proxy:+"https_proxy=$https_proxy"} "$@" >&2
}

step "1/4 bootstrapping Debian $suite"
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
printf '%s\n' 'path-exclude=/usr/share/doc/*' 'path-include=/usr/share/doc/*/copyright' \
    'path-exclude=/usr/share/locale/*' >"$root/etc/dpkg/dpkg.cfg.d/slim"
debootstrap --variant=minbase --include=ca-certificates "$suite" "$root" ${mirror:+"$mirror"} >&2
mount -t proc proc "$root/proc"

step "2/4 trusting this machine's local certificates"
for directory in /usr/local/share/ca-certificates /etc/pki/ca-trust/source/anchors; do
    [ ! -d "$directory" ] || cp -rL "$directory/." "$root/usr/local/share/ca-certificates/"
done
inside update-ca-certificates

step "3/4 installing packages"
# No init system runs in a sandbox, so packages must not try to start their services.
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod 755 "$root/usr/sbin/policy-rc.d"
inside apt-get update
inside apt-get install -y --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "${packages[@]}"
inside apt-get clean

inside useradd --create-home --shell /bin/bash --uid 1000 --groups sudo user
inside install -d -o user -g user /workspace
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
chmod 440 "$root/etc/sudoers.d/user"
# `pip install` and `npm install -g` work for `user` without a virtual environment or sudo.
printf '[global]\nbreak-system-packages = true\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$root/etc/pip.conf"
inside install -d /usr/local/lib/node_modules
inside chown -R user:user /usr/local
ln -s /dev/.hibernal/guest "$root/usr/local/bin/hibernal"
# A program that starts in a UTF-8 locale then opens one file instead of a dozen.
inside localedef --add-to-archive /usr/lib/locale/C.utf8
# The E2B SDKs start a login shell for every command; this spares each of them one process.
# shellcheck disable=SC2016
sed -i 's/\$(id -u)/${EUID:-$(id -u)}/' "$root/etc/profile"

step "4/4 packing"
umount "$root/proc"
rm -rf "$root"/var/lib/apt/lists/* "$root"/var/cache/apt/*.bin
tar --create --file "$output.part" --numeric-owner --xattrs --directory "$root" .
mv "$output.part" "$output"
