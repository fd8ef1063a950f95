#!/usr/bin/env bash
# Packs the programs in a directory as hibernal.deb and hibernal.tar.gz, and leaves those there. Usage: build.sh PROGRAMS
set -euo pipefail

programs=$(realpath "${1:?usage: build.sh PROGRAMS}")
here=$(realpath "$(dirname "$0")")
work=$(mktemp -d "$programs/package.XXXXXX")
trap 'rm -rf "$work"' EXIT
umask 022
cd "$work"
hibernal=$programs/hibernal

# What both have, laid out for /usr or /usr/local. The server looks for CRIU beside its own program.
install -D --strip --target-directory usr/lib/hibernal "$programs"/{hibernal,criu}
mkdir -p usr/bin usr/share/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
ln -s ../lib/hibernal/hibernal usr/bin/hibernal
"$hibernal" manual usr/share/man/man1
gzip -9n usr/share/man/man1/*
"$hibernal" completions bash >usr/share/bash-completion/completions/hibernal
"$hibernal" completions zsh >usr/share/zsh/vendor-completions/_hibernal
"$hibernal" completions fish >usr/share/fish/vendor_completions.d/hibernal.fish
install -D --mode 644 --target-directory usr/share/doc/hibernal "$programs"/../criu.{COPYING,tar.xz} "$here/../../README.md"
cp -r "$here/../../docs" usr/share/doc/hibernal

pack_deb() {
    mkdir -p deb/DEBIAN debian
    cp -a usr deb
    install -D --mode 644 --target-directory deb/lib/systemd/system "$here/hibernal.service"
    install -D --mode 644 --target-directory deb/etc/hibernal "$here/hibernal.toml"
    install --mode 600 "$here/environment" deb/etc/hibernal
    install "$here"/{postinst,prerm,postrm} deb/DEBIAN
    printf '/etc/hibernal/%s\n' hibernal.toml environment >deb/DEBIAN/conffiles
    touch debian/control
    local libraries
    libraries=$(dpkg-shlibdeps --warnings=0 -O deb/usr/lib/hibernal/*)
    cat >deb/DEBIAN/control <<END
Package: hibernal
Version: $("$hibernal" --version | cut -d ' ' -f 2)
Architecture: $(dpkg --print-architecture)
Maintainer: Hibernal
Section: admin
Priority: optional
Installed-Size: $(du -sk deb | cut -f 1)
Depends: ${libraries#*=}, btrfs-progs, ca-certificates, debian-archive-keyring, debootstrap, init-system-helpers, mount, nftables
Recommends: fuse3, rclone
Suggests: runsc
Description: persistent sandboxes for AI agents
 A server whose sandboxes keep their files and memory while they sleep, fork
 at once, and are saved to object storage. It needs Linux 6.7 or newer.
END
    dpkg-deb --root-owner-group -Zgzip --build deb "$programs/hibernal.deb" >/dev/null
}

# Other distributions name or lack CRIU's libraries, so this one brings all but the C library's.
pack_tarball() {
    local library package
    for library in $(ldd "$programs/criu" | awk '$2 == "=>" { print $3 }'); do
        package=$(dpkg-query --search "*/${library##*/}" | grep -v -e lib32 -e i386 | sed -n '1s/:.*//p')
        [ "$package" != libc6 ] || continue
        install -D --mode 644 --target-directory usr/lib/hibernal/lib "$library"
        install -D --mode 644 "/usr/share/doc/$package/copyright" "usr/share/doc/hibernal/libraries/$package"
    done
    # shellcheck disable=SC2016
    patchelf --force-rpath --set-rpath '$ORIGIN/lib' usr/lib/hibernal/criu
    install -D --mode 644 --target-directory usr/share/hibernal "$here"/{hibernal.toml,environment}
    mv usr/share/zsh/{vendor-completions,site-functions}
    mkdir -p usr/lib/systemd/system
    sed 's,/usr/bin/,/usr/local/bin/,' "$here/hibernal.service" >usr/lib/systemd/system/hibernal.service
    tar --create --gzip --owner 0 --group 0 --transform 's,^usr,hibernal,S' --file "$programs/hibernal.tar.gz" usr
}

pack_deb
pack_tarball
