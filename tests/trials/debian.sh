#!/usr/bin/env bash
# Makes the disk of a Debian that boots systemd on the lab's kernel, and an initramfs for it. It has the package's
# dependencies and not the package, and a root shell on port 2222. Needs root. Usage: debian.sh OUTPUT.img
set -euo pipefail

output=${1:?usage: debian.sh OUTPUT.img}
kernel=target/lab/kernel
root=$(mktemp -d "$output.root.XXXXXX")
trap 'rm -rf --one-file-system "$root" "$output.part"' EXIT
chmod 755 "$root"

echo "==> lab: installing systemd" >&2
tar --extract --file target/system.tar --directory "$root"
mkdir "$root/etc/apt.own"
cp -r /etc/apt/apt.conf.d "$root/etc/apt.own"
echo "deb $(scripts/debian-mirror.sh) $(. /etc/os-release && echo "$VERSION_CODENAME") main" >"$root/etc/apt/sources.list"
cp --dereference /etc/{hosts,resolv.conf} "$root/etc"
cp --dereference /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
mknod -m 666 "$root/dev/null" c 1 3
chroot "$root" sh -ec 'apt="apt-get -qq -o Dir::Etc::Parts=/etc/apt.own/apt.conf.d"; $apt update
    DEBIAN_FRONTEND=noninteractive $apt install --no-install-recommends systemd-sysv udev kmod >/dev/null'
cp -a "$kernel/lib/modules" "$root/usr/lib"

cd "$root"
echo "nameserver 127.0.0.53" >etc/resolv.conf
printf '%s\n' '[Match]' 'Name=en*' '[Network]' Address=203.0.113.15/24 Gateway=203.0.113.2 LinkLocalAddressing=no \
    >etc/systemd/network/lab.network
printf '%s\n' '[Socket]' ListenStream=2222 Accept=yes '[Install]' WantedBy=sockets.target >etc/systemd/system/lab.socket
printf '%s\n' '[Service]' ExecStart=-/bin/sh StandardInput=socket KillMode=process >etc/systemd/system/lab@.service
chroot . systemctl --quiet enable lab.socket systemd-networkd
# They only cost time under emulation.
chroot . systemctl --quiet mask getty.target apt-daily{,-upgrade}.timer e2scrub_reap.service ldconfig.service
chroot . systemd-machine-id-setup 2>/dev/null
cd - >/dev/null
mkfs.ext4 -q -F -d "$root" "$output.part" 12G >/dev/null

mkdir -p "$root/initramfs/modules"
cp target/busybox "$root/initramfs"
number=10
for module in $(modprobe --dirname "$kernel" --set-version "$(ls "$kernel/lib/modules")" --show-depends --all virtio_blk ext4 |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    target/busybox xzcat "$module" >"$root/initramfs/modules/$number.ko"
    number=$((number + 1))
done
install /dev/stdin "$root/initramfs/init" <<'END'
#!/busybox sh
/busybox mkdir -p /bin /new
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t devtmpfs dev /dev
mount -t ext4 /dev/vda /new && exec switch_root /new /sbin/init
END
(cd "$root/initramfs" && find . | ./busybox cpio -o -H newc) >"${output%.img}.initramfs"
mv "$output.part" "$output"
