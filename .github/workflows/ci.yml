name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # .ci/run installs Debian's packages, and Ubuntu has Chromium only as a snap.
      image: python:3.11-bookworm
      # The tests need orphaned processes to be reaped, and make network namespaces to stand in for hosts.
      options: --init --privileged --shm-size 2g
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the wheel check clones this checkout
          persist-credentials: false
      - name: Let git read a checkout that the runner's user owns
        run: git config --global --add safe.directory '*'
      - run: .ci/run
