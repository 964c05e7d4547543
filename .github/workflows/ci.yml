name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup update --no-self-update stable && rustup default stable && rustup component add clippy rustfmt
      - name: Lint and test
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run

  speed:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # ci/throughput builds an earlier commit.
          fetch-depth: 0
      - run: rustup update --no-self-update stable && rustup default stable
      - name: Compare with a recent commit
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" ci/speed
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: throughput
          path: target/throughput/results
          if-no-files-found: ignore
