#!/usr/bin/env bash
# Installs whatever is missing for a make target. Usage: install.sh run|criu|image|package|test|lab|bench|fuzz
set -euo pipefail

case $1 in
run) packages=(
    btrfs-progs build-essential ca-certificates curl debian-archive-keyring debootstrap fuse3 mount nftables rclone
) ;;
criu) packages=(
    libbsd-dev libcap-dev libnet1-dev libnftables-dev libnl-3-dev libprotobuf-c-dev libprotobuf-dev pkg-config
    protobuf-c-compiler protobuf-compiler uuid-dev
) ;;
test) packages=(chromium e2fsprogs git iproute2 iptables openssl procps python3-venv xz-utils) ;;
image) packages=(umoci) ;;
package) packages=(dpkg-dev patchelf) ;;
lab) packages=(conntrack kmod qemu-system-x86) ;;
bench) packages=(iptables) ;;
fuzz) packages=(libclang-rt-dev) ;;
esac

if command -v apt-get >/dev/null; then
    missing=()
    for package in "${packages[@]}"; do
        [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>&1)" = installed ] || missing+=("$package")
    done
    as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
    # The other targets download packages, which takes current lists too.
    if [ ${#missing[@]} -gt 0 ] || [ -z "$(find /var/lib/apt/lists -name '*Packages*' -print -quit)" ]; then
        echo "==> Installing ${missing[*]}" >&2
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq -o DPkg::Lock::Timeout=600 --no-install-recommends "${missing[@]}"
    fi
else
    echo "==> There is no apt here. This needs what Debian calls ${packages[*]}." >&2
fi

is_at_least() { printf '%s\n' "$1" "$2" | sort --version-sort --check=quiet; }

rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
if ! is_at_least "$rust" "$(cargo --version 2>/dev/null | cut -d ' ' -f 2)"; then
    echo "==> Installing Rust with rustup, since $rust or newer is needed" >&2
    if command -v rustup >/dev/null; then
        rustup toolchain install stable && rustup override set stable
    else
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
    fi
fi

[ "$1" = test ] || exit 0
{ cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add rustfmt clippy
if ! command -v npm >/dev/null || ! is_at_least v20.18 "$(node --version)"; then
    echo "==> Unpacking Node in target/node, since the JS SDK needs 20.18 or newer" >&2
    release=v22.19.0
    mkdir -p target/node
    curl -sSfL "https://nodejs.org/dist/$release/node-$release-linux-$(uname -m | sed 's/x86_64/x64/; s/aarch64/arm64/').tar.xz" |
        tar --extract --xz --strip-components=1 --directory target/node
fi
