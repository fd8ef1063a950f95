#!/usr/bin/env bash
# Usage: workshop.sh OUTPUT.tar C-SOURCES
# The base template with a compiler and fio, and in /inputs a repository, wheels and sources to work on.
set -euo pipefail

root=$1.root
trap 'rm -rf --one-file-system "$root"' EXIT
mkdir -p "$root/inputs"
tar --extract --file target/base.tar --directory "$root"
cp /etc/resolv.conf /etc/hosts "$root/etc/"
cp -r target/mirror/wheels "$root/inputs/wheels"
cp -r "$2" "$root/inputs/sources"
chroot "$root" sh -ec 'apt-get update -qq; apt-get install -qq --no-install-recommends fio gcc libc6-dev; apt-get clean
    mkdir /repository; cd /repository; cp -r /usr/include /usr/share /usr/lib/python3* .
    git init -q; git add .; git -c user.name=bench -c user.email=bench -c gc.auto=0 commit -qm all; git repack -adq
    cd /; tar -cf inputs/repository.tar repository; rm -r repository; chmod -R a+rX inputs' >/dev/null
tar --create --file "$1" --numeric-owner --xattrs --directory "$root" .
