name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # a new torch can break what no commit has touched
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.versions }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # Lint, the manual and every kind of test.
          - { versions: pinned, python: "3.11", run: .ci/run }
          - { versions: oldest, python: "3.10", run: make test CONSTRAINTS=constraints-oldest.txt }
          - { versions: newest, python: "3.13", run: make test test-integration CONSTRAINTS=newest.txt }
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ matrix.versions }}-${{ hashFiles('csrc/**', 'CMakeLists.txt') }}
          restore-keys: ccache-${{ matrix.versions }}-
      - run: sudo apt-get update && sudo apt-get install --yes ccache
      - name: Let torch and its Triton be the newest
        if: matrix.versions == 'newest'
        run: grep -Ev '^(torch|triton)==' constraints.txt > newest.txt
      - run: ${{ matrix.run }}
