name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  each-change:
    strategy:
      fail-fast: false
      matrix:
        script: [run, docs, install]
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/${{ matrix.script }}

  # These take hours in all, so start them by hand before a release. .ci/cluster needs root and .ci/gpu a GPU.
  release:
    if: github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        script: [real-stacks, matrix 2.11.0, matrix 2.12.0, matrix 2.16.0]
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/${{ matrix.script }}
