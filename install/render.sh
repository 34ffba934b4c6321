#!/bin/sh
# Usage: render.sh [HELM FLAG...]
# Prints the chart as a plain manifest. With no flags, that is berth.yaml.
set -eu
manifest=$(helm template berth "$(dirname "$0")/chart" --namespace kube-system --kube-version 1.34.0 --no-hooks "$@")
# shellcheck disable=SC2016 # the backquotes are text
echo '# Written by `make manifest` from the chart. Before deleting it, run `berth-agent uninstall --cluster`.'
# Helm's versions differ in their blank lines.
printf '%s\n' "$manifest" | sed '/^$/d'
