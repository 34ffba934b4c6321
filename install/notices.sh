#!/bin/bash
# Usage: notices.sh FOLDER
# Fills FOLDER with the licences of what is linked into the two programs: crates, Rust's library and glibc.
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p "$1/crates"
folder=$(realpath "$1")
cd "$(dirname "$0")/.."

# Only berth's own crates are printed with a path.
cargo tree --quiet --locked --package berth --package berth-agent --edges normal,no-proc-macro --prefix none \
    --format '{p} {l} {r}' | sed '/ (\//d; /^$/d; s/ (\*)$//' | LC_ALL=C sort -u >"$folder/crates.txt"
sources=$(cargo metadata --quiet --locked --format-version 1 --filter-platform "$(rustc --print host-tuple)" |
    grep -o '"manifest_path":"[^"]*' | cut -d'"' -f4)
while read -r name version _; do
    crate=$name-${version#v}
    manifest=$(grep -F "/$crate/Cargo.toml" <<<"$sources") || { echo "notices.sh: no source of $crate" >&2; exit 1; }
    (cd "${manifest%/*}/.." && find "$crate" -type f -regextype posix-extended \
        -iregex '.*/(licen[cs]e|copying|copyright|notice)[^/]*' -exec cp --parents -t "$folder/crates" {} +)
done <"$folder/crates.txt"

install -D -m 644 -t "$folder/rust" "$(rustc --print sysroot)/share/doc/rust/COPYRIGHT-library.html"
install -D -m 644 -t "$folder/glibc" /usr/share/doc/libc6/copyright /usr/share/common-licenses/LGPL-2.1
dpkg-query --show --showformat '${source:Package} ${source:Version}\n' libc6-dev >"$folder/glibc/version"
chmod -R u=rwX,go=rX "$folder"
