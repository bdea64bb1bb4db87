# llama.cpp changes weekly, and users update it. This tries `kvseq serve` and `attach` with the newest releases.
name: newest llama.cpp

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kvseq-build
          key: newest-${{ github.run_id }}
          restore-keys: newest-
      - run: sudo apt-get update && sudo apt-get install -y libsqlite3-dev ccache
      - run: make test-newest
