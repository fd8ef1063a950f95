#!/usr/bin/env bash
# Unpacks Debian's runsc, and its kernel for clouds. Installing that would change how the machine boots.
# Usage: isolations.sh DIRECTORY
set -euo pipefail

output=${1:?usage: isolations.sh DIRECTORY}
source "$(dirname "$0")/backports.sh"

package=$(apt-cache depends linux-image-cloud-amd64 | grep -o 'linux-image-[0-9][^ ]*' | head -n 1) ||
    fail "apt here has no linux-image-cloud-amd64"
echo "==> lab: fetching runsc and $package" >&2
(cd "$work" && backports apt-get -qq download runsc && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package")
rm -rf "$output"
mkdir -p "$output"
for archive in "$work"/*.deb; do dpkg --extract "$archive" "$output"; done
[ -e "$output/lib" ] || ln -s usr/lib "$output/lib"
depmod --basedir "$output" "${package#linux-image-}"
ln -s "boot/vmlinuz-${package#linux-image-}" "$output/vmlinuz"
touch "$output/unpacked"
