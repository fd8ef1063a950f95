#!/usr/bin/env bash
# Runs PostgreSQL for a test, with its data and its socket in DIRECTORY. Usage: postgres.sh DIRECTORY [OPTION...]
set -euo pipefail

directory=${1:?usage: postgres.sh DIRECTORY [OPTION...]}
bin=$(echo "$(dirname "$0")"/../target/postgres/usr/lib/postgresql/*/bin)
[ -d "$bin" ] || { echo 'PostgreSQL is missing; run "make target/postgres/unpacked"' >&2; exit 1; }
# It refuses to run as root, and has to get into a checkout and a directory that may be private.
run=()
[ "$(id -u)" != 0 ] || run=(setpriv --reuid=65534 --regid=65534 --clear-groups --securebits=+no_setuid_fixup
    --inh-caps=+dac_override --ambient-caps=+dac_override)

if [ ! -d "$directory/data" ]; then
    "${run[@]}" "$bin/initdb" --no-sync --no-locale --encoding=UTF8 --auth=trust --username=test "$directory/data" >/dev/null
    # The lab's pods.
    echo 'host all all 10.0.0.0/8 trust' >>"$directory/data/pg_hba.conf"
fi
exec "${run[@]}" "$bin/postgres" -D "$directory/data" -k "$directory" -h '' -F --jit=off "${@:2}"
