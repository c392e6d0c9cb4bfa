name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: setup.cfg
      - run: python -m pip install --editable ".[test]"
      - name: Allow Chromium's sandbox
        if: matrix.os == 'ubuntu-latest'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pytest -q -n auto --dist worksteal
        env:
          # With CI set, the browser tests fail without Chromium, which only this image has.
          CI: ${{ matrix.os == 'ubuntu-latest' && 'true' || '' }}
      - run: python .ci/check_install.py

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: setup.cfg
      - run: make lint docs
