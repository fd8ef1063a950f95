#!/usr/bin/env bash
# Puts the programs on the system, as an OCI archive whose tag is the version. Needs root, and no Docker.
# Usage: image.sh SYSTEM.tar PROGRAMS OUTPUT.tar
set -euo pipefail

usage="usage: image.sh SYSTEM.tar PROGRAMS OUTPUT.tar"
system=${1:?$usage} programs=${2:?$usage} output=${3:?$usage}
work=$(mktemp -d "$output.XXXXXX")
trap 'rm -rf "$work"' EXIT

image=$work/layout:$("$programs/hibernal" --version | cut -d ' ' -f 2)
# The server looks for CRIU beside its own program.
install -D --strip --target-directory "$work/programs/usr/local/bin" "$programs"/{hibernal,criu}
install -D --mode 644 --target-directory "$work/programs/usr/local/share/doc/criu" "$(dirname "$programs")"/criu.{COPYING,tar.xz}
umoci init --layout "$work/layout"
umoci new --image "$image"
umoci raw add-layer --image "$image" "$system"
umoci insert --image "$image" "$work/programs" /
umoci config --image "$image" --config.entrypoint hibernal --config.cmd supervise --config.cmd serve \
    --config.env PATH=/usr/local/bin:/usr/sbin:/usr/bin --config.env HIBERNAL_LISTEN=0.0.0.0:8700 \
    --config.exposedports 8700/tcp --config.volume /var/lib/hibernal
umoci gc --layout "$work/layout"
tar --create --file "$work/image.tar" --directory "$work/layout" .
mv "$work/image.tar" "$output"
