#!/bin/bash
# Usage: dist.sh BINARIES FOLDER
# Packs the berth and berth-agent in BINARIES, with the systemd unit, as FOLDER/berth-VERSION-linux-ARCH.tar.gz.
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 BINARIES FOLDER" >&2; exit 2; }
binaries=$1 folder=$2
here=$(cd "$(dirname "$0")" && pwd)
name=berth-$("$here/version.sh")-linux-$(uname -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install -D -m 755 -t "$work/$name" "$binaries/berth" "$binaries/berth-agent"
install -m 644 -t "$work/$name" "$here/../LICENSE" "$here/../README.md" "$here/berth-agent.service"
mkdir -p "$folder"
tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime="@${SOURCE_DATE_EPOCH:-0}" -C "$work" "$name" |
    gzip --no-name >"$folder/$name.tar.gz"
(cd "$folder" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$folder/$name.tar.gz"
