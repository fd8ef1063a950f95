#!/usr/bin/env bash
# Prints the Debian archive that this machine's apt uses, or nothing if it uses none.
set -euo pipefail

# shellcheck disable=SC2016
uri=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 2>/dev/null | sed -n 1p || true)}
case $uri in
mirror+file:*) list=${uri#mirror+file:} && grep -m 1 -oE '^https?://[^[:space:]]+' "${list%/}" ;;
*) echo "$uri" ;;
esac
