name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the dependencies, advisories included
        run: |
          rustup toolchain install stable --profile minimal
          cargo install --locked cargo-deny --version '^0.19'
          cargo deny --locked --workspace check

  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(install/version.sh)"
      - name: Install tools
        run: |
          rustup toolchain install stable --profile minimal
          sudo apt-get update
          sudo apt-get install --yes buildah
      - name: Build the binaries and the image
        env:
          ARCH: ${{ matrix.arch }}
        run: |
          SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
          export SOURCE_DATE_EPOCH
          make dist
          binaries=target/$(rustc --print host-tuple)/release
          "$binaries/berth-agent" --version
          install/notices.sh target/notices
          sudo --preserve-env=SOURCE_DATE_EPOCH BASE=debian:bookworm-slim NOTICES=target/notices \
            install/image/build.sh "$binaries" "dist/berth-image-$ARCH.tar"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.arch }}
          path: dist/
          if-no-files-found: error

  publish:
    needs: [audit, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      # The host of a container registry that takes this token.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push the image
        run: |
          repository=${REGISTRY:?set the repository variable REGISTRY}/${GITHUB_REPOSITORY,,}
          buildah login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          buildah manifest create release
          for archive in dist/berth-image-*.tar; do
            buildah manifest add release "oci-archive:$archive"
          done
          buildah manifest push --all release "docker://$repository:${GITHUB_REF_NAME#v}"
      - name: Push the chart
        run: |
          repository=${REGISTRY:?set the repository variable REGISTRY}/${GITHUB_REPOSITORY,,}
          sed -i "s|repository: localhost/berth|repository: $repository|" install/chart/values.yaml
          install/render.sh >dist/berth.yaml
          helm package install/chart --destination dist
          helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push dist/berth-*.tgz "oci://${repository%/*}/charts"
      - name: Publish the release
        run: |
          rm dist/*.sha256
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/* SHA256SUMS
