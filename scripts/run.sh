#!/usr/bin/env bash
# Starts the server, gives it the base template if it has none, and prints what to export.
# Usage: run.sh HIBERNAL BASE.tar
set -euo pipefail

hibernal=$(realpath "$1")
# The clients below are to find this server through its data directory, and no other.
unset HIBERNAL_URL

log=$(mktemp)
"$hibernal" serve 2> >(trap '' INT TERM; tee "$log" >&2) &
server=$!
trap 'rm -f "$log"; kill "$server" 2>/dev/null || true; wait "$server" 2>/dev/null' EXIT

until grep -q 'listening on' "$log"; do
    kill -0 "$server" 2>/dev/null || exit 1
    sleep 0.1
done
if ! "$hibernal" template ls | grep -q '^base '; then
    "$hibernal" template import base "$2" >/dev/null
fi

printf '\nHibernal is ready. Paste this into another terminal:\n\n'
"$hibernal" env
# shellcheck disable=SC2016
printf 'export PATH=%q:"$PATH"\n\n' "${hibernal%/*}"
printf 'Ctrl+C stops the server. Sandboxes keep running, and the next "make run" adopts them.\n'
wait "$server"
