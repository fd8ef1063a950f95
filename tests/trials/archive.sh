#!/usr/bin/env bash
# Copies as much of Debian's archive as the base template is built from, with its signatures, so that a server can build
# that with no way out. Usage: archive.sh BASE.tar DIRECTORY
set -euo pipefail

usage="usage: archive.sh BASE.tar DIRECTORY"
base=${1:?$usage} output=${2:?$usage}
mirror=$(scripts/debian-mirror.sh)
inside() { tar --extract --to-stdout --file "$base" "./$1"; }
copy() { sed "s,.*,url=${mirror%/}/&\noutput=$output/&," | curl --fail-early -fsSL --create-dirs --config -; }

suite=dists/$(inside usr/lib/os-release | sed -n 's/^VERSION_CODENAME=//p')
index=$suite/main/binary-$(dpkg --print-architecture)/Packages.gz
printf '%s\n' "$suite"/{InRelease,main/i18n/Translation-en.xz} "$index" | copy
install -D "$output/$index" "$output/${index%/*}/by-hash/SHA256/$(sha256sum <"$output/$index" | cut -d ' ' -f 1)"
awk '$1 == "Package:" { name = $2; if (NR == FNR) wanted[name] } $1 == "Filename:" && name in wanted { print $2 }' \
    <(inside var/lib/dpkg/status) <(zcat "$output/$index") | copy
