# Sourced. It makes $work, and `backports`, which runs an apt program on Debian 12's backports alone.
# The machine does not gain that source of packages.

fail() { printf 'cannot fetch a package: %s\n' "$*" >&2; exit 1; }

mirror=$(scripts/debian-mirror.sh)
[ -n "$mirror" ] || fail "apt here uses no Debian archive; set DEBIAN_MIRROR to one"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" >"$work/sources.list"

backports() {
    "$1" -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none" \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" "${@:2}"
}

backports apt-get -qq update
