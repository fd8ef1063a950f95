#!/usr/bin/env bash
# Downloads what the built-in templates install, so that tests can build them with no way out. Needs root.
# Usage: mirror.sh DIRECTORY
set -euo pipefail

rm -rf --one-file-system "$1"
mkdir -p "$1"/{root,debian,wheels}
mirror=$(realpath "$1")

target/venv/bin/pip download --quiet --python-version 3.11 --only-binary :all: --no-deps --dest "$mirror/wheels" \
    --requirement templates/code-interpreter-v1/requirements.txt

# The base template's own apt knows what it lacks.
tar --extract --file target/base.tar --directory "$mirror/root"
cp /etc/resolv.conf /etc/hosts "$mirror/root/etc/"
chroot "$mirror/root" sh -c 'apt-get update -qq &&
    apt-get install -qq --download-only --no-install-recommends docker.io docker-compose'
cd "$mirror/debian"
for package in ../root/var/cache/apt/archives/*.deb; do
    mv "$package" "$(basename "${package//%/_}")"
done
dpkg-scanpackages . >Packages
rm -rf --one-file-system ../root
