#!/bin/bash
# Usage: build.sh BINARIES ARCHIVE
# Builds the Containerfile with buildah from the berth and berth-agent in the folder BINARIES, and writes an OCI
# archive for `ctr images import`.
#   IMAGE    the name inside the archive (default: the chart's, localhost/berth:VERSION)
#   BASE     a Debian image to take the firewall tools from (default: a base made from this machine's, with no network)
#   NOTICES  a folder that notices.sh has filled, for an image that is to be passed on
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 BINARIES ARCHIVE" >&2; exit 2; }
binaries=$1 archive=$2
here=$(cd "$(dirname "$0")" && pwd)
image=${IMAGE:-localhost/berth:$("$here/../version.sh")}
command -v buildah >/dev/null || { echo "building the image needs buildah (Debian: apt-get install buildah)" >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A private store: the build neither reads nor leaves anything in the user's own.
# buildah takes a lock in its CNI folder even when it uses no network, so that one is private too.
printf '[network]\nnetwork_config_dir = "%s"\n' "$work/cni" >"$work/containers.conf"
export CONTAINERS_CONF=$work/containers.conf
builder() { buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"; }

base=${BASE:-}
if [ -z "$base" ]; then
    base=localhost/berth-base
    sh "$here/collect.sh" "$work/base" sh bash ldd cp ln mkdir chmod sed sort
    container=$(builder from scratch)
    builder add --quiet "$container" "$work/base" /
    builder commit --quiet --rm "$container" "$base" >/dev/null
fi

install -D -m 755 -t "$work/context/bin" "$binaries/berth" "$binaries/berth-agent"
cp "$here/collect.sh" "$work/context/"
install -D -m 644 -t "$work/context/doc" "$here/../../LICENSE"
[ -z "${NOTICES:-}" ] || cp -R "$NOTICES" "$work/context/doc/licenses"
builder build --quiet --isolation chroot --timestamp "${SOURCE_DATE_EPOCH:-0}" --build-arg "BASE=$base" \
    --file "$here/Containerfile" --tag "$image" "$work/context" >/dev/null
builder push --quiet --disable-compression "$image" "oci-archive:$work/image.tar:$image"
mkdir -p "$(dirname "$archive")"
mv "$work/image.tar" "$archive"
echo "$archive holds $image"
