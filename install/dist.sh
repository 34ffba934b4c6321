#!/bin/bash
# Usage: dist.sh BINARIES FOLDER
# Packs the berth and berth-agent in BINARIES, with the systemd unit, shell completions, the manual and the
# licences, as FOLDER/berth-VERSION-linux-ARCH.tar.gz.
set -euo pipefail
umask 022
[ $# -eq 2 ] || { echo "usage: $0 BINARIES FOLDER" >&2; exit 2; }
binaries=$1 folder=$2
here=$(cd "$(dirname "$0")" && pwd)
name=berth-$("$here/version.sh")-linux-$(uname -m)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
install -D -m 755 -t "$work/$name" "$binaries/berth" "$binaries/berth-agent"
install -m 644 -t "$work/$name" "$here"/../{LICENSE,README.md,CHANGELOG.md} "$here/berth-agent.service"
install -D -m 644 -t "$work/$name/docs" "$here"/../docs/*.*
mkdir "$work/$name/completions"
for pair in bash:berth-agent.bash zsh:_berth-agent fish:berth-agent.fish; do
    "$binaries/berth-agent" completions "${pair%:*}" >"$work/$name/completions/${pair#*:}"
done
"$here/notices.sh" "$work/$name/licenses"
mkdir -p "$folder"
tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime="@${SOURCE_DATE_EPOCH:-0}" -C "$work" "$name" |
    gzip --no-name >"$folder/$name.tar.gz"
(cd "$folder" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$folder/$name.tar.gz"
