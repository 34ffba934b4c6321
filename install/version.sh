#!/bin/sh
# Prints the workspace's version.
sed -n 's/^version = "\(.*\)"$/\1/p' "$(dirname "$0")/../Cargo.toml"
