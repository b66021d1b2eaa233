#!/usr/bin/env bash
# Puts promtool into the given directory. conda-forge's prometheus package lacks it.
# Debian's package has it, but installing that starts a server, so it is only unpacked.
set -euo pipefail

mkdir -p "$1"
to=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 777 "$work" # apt downloads as an unprivileged user.
cd "$work"

package=prometheus
apt-cache show prometheus >/dev/null 2>&1 || apt-get update -qq
# Since Debian 13, promtool is a package of its own.
apt-cache show promtool 2>/dev/null | grep '^Package:' >/dev/null && package=promtool
apt-get download -qq "$package" || { apt-get update -qq && apt-get download -qq "$package"; }
dpkg-deb --extract ./*.deb unpacked
install unpacked/usr/bin/promtool "$to"
