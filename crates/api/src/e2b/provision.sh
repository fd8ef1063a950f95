set -e
has() { command -v "$1" >/dev/null; }

if ! grep -q '^user:' /etc/passwd; then
    # Not every image has a program for this.
    id=1000
    while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
    echo "user:x:$id:$id::/home/user:$(command -v bash || echo /bin/sh)" >>/etc/passwd
    echo "user:x:$id:" >>/etc/group
    [ ! -f /etc/shadow ] || echo 'user:*:20000:0:99999:7:::' >>/etc/shadow
    mkdir -p /home/user
    [ ! -d /etc/skel ] || cp -R /etc/skel/. /home/user
    chown -R $id:$id /home/user
fi

# The SDKs' ready commands use the last three.
wanted=
for pair in sudo:sudo curl:curl ss:iproute2 pgrep:procps; do
    has "${pair%:*}" || wanted="$wanted ${pair#*:}"
done
install_wanted() {
    if has apt-get; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
    else
        apk add --quiet "$@"
    fi
}
# shellcheck disable=SC2086
if [ -n "$wanted" ] && ! has apt-get && ! has apk; then
    echo "going on without$wanted, as the image has neither apt nor apk"
elif [ -n "$wanted" ] && ! install_wanted ca-certificates $wanted; then
    echo "cannot install$wanted; try again, or add that to the image"
    exit 1
fi

mkdir -p /etc/sudoers.d /code /usr/local
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
find /code /usr/local -type d -exec chmod 777 {} +
