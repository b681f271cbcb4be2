name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  archive:
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: linux-x86_64
            runner: ubuntu-24.04
            make: test-install DIST_LIBC=gnu
            files: build/mxpred-*.tar.gz
          - name: linux-aarch64
            runner: ubuntu-24.04-arm
            make: test-install DIST_LIBC=gnu
            files: build/mxpred-*.tar.gz
          - name: linux-x86_64-musl
            runner: ubuntu-24.04
            targets: x86_64-unknown-linux-musl
            packages: musl-tools
            make: test-musl
            files: build/mxpred-*.tar.gz
          - name: windows
            runner: ubuntu-24.04
            targets: x86_64-pc-windows-gnu
            packages: gcc-mingw-w64-x86-64 g++-mingw-w64-x86-64-posix wine wine64
            make: test-windows
            files: build/mxpred-*.zip
          # The runner has an NDK, and sets ANDROID_NDK_HOME.
          - name: android
            runner: ubuntu-24.04
            targets: aarch64-linux-android armv7-linux-androideabi x86_64-linux-android
            make: aar test-aar
            files: build/mxpred-*.aar
          - name: apple
            runner: ubuntu-24.04
            targets: aarch64-apple-ios aarch64-apple-ios-sim aarch64-apple-darwin
            make: test-xcframework
            files: build/mxpred-*.xcframework.zip
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    env:
      RUSTUP_TOOLCHAIN: 1.93.1
      TARGETS: ${{ matrix.targets }}
      PACKAGES: ${{ matrix.packages }}
    steps:
      - uses: actions/checkout@v4
      - name: Install the tools
        run: |
          # The documentation holds the standard library's licence notices.
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rust-docs
          echo "$TARGETS" | xargs --no-run-if-empty rustup target add
          sudo apt-get update
          echo "$PACKAGES" | xargs sudo apt-get install -y --no-install-recommends zip unzip
      - name: Build and check
        run: make ${{ matrix.make }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: ${{ matrix.files }}
          if-no-files-found: error

  publish:
    needs: archive
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum mxpred-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes mxpred-* SHA256SUMS
