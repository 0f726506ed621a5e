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
          - { env: torch, python: "3.11" }
          - { env: py312-cuda, python: "3.12" }
          - { env: py313-checked, python: "3.13" }
          - { env: py311-oldest, python: "3.11" }
          - { env: lint, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./tox.sh -e ${{ matrix.env }} --skip-missing-interpreters false
