#!/usr/bin/env bash
# Installs whatever is missing for a make target. Usage: install.sh run|test|bench
set -euo pipefail

# Each entry is a program, and the Debian package that has it.
case $1 in
run) needs=(cc:build-essential curl:curl debootstrap:debootstrap mkfs.btrfs:btrfs-progs losetup:mount nft:nftables) ;;
test) needs=(busybox:busybox-static git:git ip:iproute2 iptables:iptables node:nodejs npm:npm python3:python3) ;;
bench) needs=(iptables:iptables) ;;
esac

missing=()
for need in "${needs[@]}"; do
    command -v "${need%%:*}" >/dev/null || missing+=("${need#*:}")
done
if [ "$1" = test ] && ! python3 -c 'import ensurepip' 2>/dev/null; then
    missing+=(python3-venv)
fi

if [ ${#missing[@]} -gt 0 ]; then
    if ! command -v apt-get >/dev/null; then
        echo "Install what Debian calls ${missing[*]}, then try again." >&2
        exit 1
    fi
    as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
    echo "==> Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        ca-certificates "${missing[@]}"
fi

if ! command -v cargo >/dev/null; then
    echo "==> Installing Rust with rustup" >&2
    curl --proto '=https' --silent --show-error --fail https://sh.rustup.rs | sh -s -- -y --no-modify-path
fi
if [ "$1" = test ] && ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
    rustup component add rustfmt clippy
fi
