#!/bin/sh
# Usage: collect.sh ROOT [PROGRAM...]
# Makes ROOT a file system that holds this system's firewall tools, each PROGRAM, and the libraries that they load.
set -eu
root=$1
shift
PATH=$PATH:/usr/sbin:/sbin

locate() {
    command -v "$1" || { echo "collect.sh: $1 is not installed" >&2; exit 1; }
}

mkdir -p "$root/etc" "$root/run" "$root/tmp" "$root/var" "$root/usr/bin" "$root/usr/sbin" "$root/usr/lib" "$root/usr/lib64"
chmod 1777 "$root/tmp"
ln -s ../run "$root/var/run"
for folder in bin sbin lib lib64; do ln -s "usr/$folder" "$root/$folder"; done

programs=
for name in nft xtables-nft-multi xtables-legacy-multi; do
    path=$(locate "$name")
    cp -L "$path" "$root/usr/sbin/"
    programs="$programs $path"
done
for name in "$@"; do
    path=$(locate "$name")
    cp -L "$path" "$root/usr/bin/"
    programs="$programs $path"
done

for family in iptables ip6tables; do
    for verb in "" -save -restore; do
        ln -s xtables-nft-multi "$root/usr/sbin/$family$verb"
        ln -s xtables-nft-multi "$root/usr/sbin/$family-nft$verb"
        ln -s xtables-legacy-multi "$root/usr/sbin/$family-legacy$verb"
    done
done

# iptables loads its matches and targets from this folder at run time.
extensions=
for folder in /usr/lib/*/xtables /usr/lib/xtables /usr/lib64/xtables; do
    if [ -d "$folder" ]; then extensions=$folder; fi
done
[ -n "$extensions" ] || { echo "collect.sh: found no xtables folder under /usr/lib" >&2; exit 1; }
mkdir -p "$root$extensions"
cp -RP "$extensions/." "$root$extensions"

# shellcheck disable=SC2086 # $programs is a list of paths
libraries=$(ldd $programs "$extensions"/*.so 2>/dev/null | sed -n 's|^[[:space:]][^/]*\(/[^ ]*\) (0x.*|\1|p' | sort -u)
for file in $libraries /etc/protocols /etc/services; do
    mkdir -p "$root${file%/*}"
    cp -L "$file" "$root$file"
done

# Licence texts, and the package versions that vulnerability scanners read.
if command -v dpkg-query >/dev/null; then
    mkdir -p "$root/var/lib/dpkg/status.d"
    # shellcheck disable=SC2086 # lists of paths
    patterns=$(printf '%s\n' $programs $libraries | sed 's|^/usr||; s|^|*|')
    set -f
    # shellcheck disable=SC2086 # a list of patterns
    for package in $(dpkg-query --search $patterns 2>/dev/null | sed '/^diversion/d; s/: .*//' | sort -u); do
        dpkg-query --status "$package" >"$root/var/lib/dpkg/status.d/${package%:*}"
        notice=/usr/share/doc/${package%:*}/copyright
        if [ -e "$notice" ]; then install -D -m 644 "$notice" "$root$notice"; fi
    done
    cp -L /etc/os-release "$root/etc/"
fi
