#!/usr/bin/env bash
# Builds CRIU from the source in Debian unstable, since the releases that distributions ship fail on recent
# kernels. apt checks the source against Debian's keys. Usage: build-criu.sh OUTPUT
set -euo pipefail

output=${1:?usage: build-criu.sh OUTPUT}
oldest=4.2.1
fail() { printf 'cannot build CRIU: %s\n' "$*" >&2; exit 1; }

mirror=$("$(dirname "$0")/debian-mirror.sh")
# On other distributions, the archive that debootstrap would use.
[ -n "$mirror" ] || mirror=$(sed -n 's/^DEF_MIRROR="\(.*\)"/\1/p' /usr/sbin/debootstrap)
[ -n "$mirror" ] || fail "no Debian archive is known; set DEBIAN_MIRROR to one"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
mkdir -p "$work/lists/partial" "$work/none"
echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >"$work/sources.list"
apt() {
    apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" "$@"
}

echo "==> CRIU: 1/2 fetching the source" >&2
apt update
(cd "$work" && apt source --download-only --tar-only criu)
tar --extract --file "$work"/criu_*.orig.tar.?z --directory "$work"
source=$(echo "$work"/criu-*)
dpkg --compare-versions "${source##*-}" ge "$oldest" || fail "the archive has ${source##*-}, and $oldest is needed"

# Its licence asks that the source go with the program.
mkdir -p "$(dirname "$output")"
tar --create --xz --file "$output.tar.xz" --directory "$work" "${source##*/}"

echo "==> CRIU: 2/2 compiling ${source##*-}, which takes a minute or two" >&2
MAKEFLAGS='' make --directory "$source" --jobs "$(nproc)" criu WERROR=0 >"$work/log" 2>&1 || fail "$(tail "$work/log")"
install --strip "$source/criu/criu" "$output"
install --mode 644 "$source/COPYING" "$output.COPYING"
