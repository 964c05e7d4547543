# A tag such as v0.1.0 makes a draft release. If the repository's variable IMAGE names an image, with its
# registry, that is pushed too, with the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
      ROOT: target/static/${{ matrix.arch }}/root
    defaults:
      run:
        shell: sudo --preserve-env bash -eo pipefail {0}
    steps:
      - uses: actions/checkout@v4
      - name: Give root the runner's tools
        shell: bash
        run: |
          rustup update --no-self-update stable && rustup default stable
          sudo ln -sf "$HOME"/.cargo/bin/{cargo,rustc,rustup} /usr/local/bin/
          printf '%s\n' "RUSTUP_HOME=$HOME/.rustup" "SOURCE_COMMIT=${GITHUB_SHA:0:7}" >>"$GITHUB_ENV"
      - name: Build and check the binary
        run: |
          packaging/build-static --install-tools
          ci/smoke-test "$ROOT/usr/bin/hayase"
          version=$("$ROOT/usr/bin/hayase" --version | cut -d' ' -f2)
          [[ $GITHUB_REF_TYPE != tag || $GITHUB_REF_NAME == "v$version" ]]
          grep -qx "appVersion: $version" packaging/chart/Chart.yaml
          install -Dm 644 -t dist "target/static/$ARCH"/*.tar.gz
      - name: Build and check the package
        run: |
          ci/deb-check --binary "$ROOT/usr/bin/hayase"
          packaging/build-deb --binary "$ROOT/usr/bin/hayase" --output dist
      - name: Build the image
        run: |
          docker build --file packaging/Dockerfile --build-context "static=$ROOT" --tag "hayase:$ARCH" --tag hayase .
          docker run --rm "hayase:$ARCH" bench
          docker save "hayase:$ARCH" hayase:latest | gzip >"dist/hayase-image-$ARCH.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  publish:
    needs: build
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: azure/setup-helm@v4
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm lint --strict packaging/chart --set image.repository=hayase
          helm package packaging/chart --destination dist
          cp packaging/{compose.yaml,seccomp.json} dist
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md dist/* SHA256SUMS
      - name: Push the image
        if: vars.IMAGE
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          name=$IMAGE:${GITHUB_REF_NAME#v}
          for arch in amd64 arm64; do
            docker load --input "dist/hayase-image-$arch.tar.gz"
            docker tag "hayase:$arch" "$name-$arch"
            docker push "$name-$arch"
          done
          docker buildx imagetools create --tag "$name" "$name"-{amd64,arm64}
