#!/usr/bin/env bash
# Runs PostgreSQL for a test, with its data and its socket in DIRECTORY. Usage: postgres.sh DIRECTORY [OPTION...]
set -euo pipefail

directory=${1:?usage: postgres.sh DIRECTORY [OPTION...]}
bin=$(echo "$(dirname "$0")"/../target/postgres/usr/lib/postgresql/*/bin)
[ -d "$bin" ] || { echo 'PostgreSQL is missing; run "make target/postgres/unpacked"' >&2; exit 1; }
# It refuses to run as root, and no other user may be able to read the checkout.
run=()
[ "$(id -u)" != 0 ] || run=(unshare --map-user=1 --map-group=1)

[ -d "$directory/data" ] ||
    "${run[@]}" "$bin/initdb" --no-sync --no-locale --encoding=UTF8 --auth=trust --username=test "$directory/data" >/dev/null
exec "${run[@]}" "$bin/postgres" -D "$directory/data" -k "$directory" -h '' -F --jit=off "${@:2}"
