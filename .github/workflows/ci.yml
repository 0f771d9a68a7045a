name: CI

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
    name: ${{ matrix.part }}
    runs-on: ubuntu-latest
    # Debian 12, with the oldest Rust that the workspace supports.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The parts that `cargo xtask test --list` shows. A test of xtask keeps this line complete.
        part: [lint, rust, gpu, cpu, models, bindings]
    steps:
      - uses: actions/checkout@v4
        with:
          # Programs of the last release are taken from the history.
          fetch-depth: 0
      # The checkout belongs to another user than the container's.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      # Compiled dependencies. Four of the parts make the same build, and so share an entry.
      - uses: Swatinem/rust-cache@v2
        with:
          shared-key: ${{ (matrix.part == 'lint' || matrix.part == 'cpu') && matrix.part || 'build' }}
          cache-on-failure: true
      # Downloads. What xtask makes from them takes little time, and so is never stale.
      - uses: actions/cache@v4
        if: matrix.part == 'models'
        with:
          path: ~/.cache/huggingface
          key: hub-${{ hashFiles('xtask/scripts/zoolib/*.py', 'xtask/scripts/decoder.py') }}
          restore-keys: hub-
      - run: .ci/run ${{ matrix.part }}
      # The Rust cache would keep the folders of these without their files.
      - if: always()
        run: cd target && rm -rf conda-packages conformance decoder lavapipe light-jobs onnxruntime venv zoo
