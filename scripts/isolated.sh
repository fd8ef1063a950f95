#!/usr/bin/env bash
# Runs a command in network, mount and pid namespaces of its own, from which there is no way out.
set -euo pipefail

if [ $$ != 1 ]; then
    exec unshare --net --mount --pid --fork --mount-proc --kill-child bash "$0" "$@"
fi
ip link set lo up
# Nothing here may find a cloud's address or key, a proxy, or the settings for a real server.
while read -r name; do unset "$name"; done < <(compgen -e | grep -iE '^(E2B_|OPEN_SANDBOX_|HIBERNAL_|SSL_CERT_FILE)|_proxy$')
export ISOLATED=1 PYTHONDONTWRITEBYTECODE=1
# This shell stays as PID 1, to reap the guests that outlive a server.
"$@" || exit
