name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.env }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { env: quick, python: "3.11" }
          - { env: torch, python: "3.14" }
          - { env: cuda, python: "3.12" }
          - { env: bare, python: "3.11" }
          - { env: nvrtc12, python: "3.12" }
          - { env: py313-checked, python: "3.13" }
          - { env: py314t, python: "3.14t" }
          - { env: py310-oldest, python: "3.10" }
          - { env: lint, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./tox.sh -e ${{ matrix.env }}
      - uses: actions/upload-artifact@v4
        with:
          name: cases-${{ matrix.env }}
          path: build/cases
          if-no-files-found: ignore

  cases:
    name: every case runs somewhere
    needs: tox
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: build/cases
          merge-multiple: true
      - run: python3 tests/cases.py build/cases
