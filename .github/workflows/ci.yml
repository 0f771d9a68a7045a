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
        part: [lint, rust, gpu, cpu, systems, models, bindings]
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
      - uses: actions/setup-node@v4
        if: matrix.part == 'systems'
        with:
          node-version: 20
      # Compiled dependencies. Four of the parts make the same build, and so share an entry.
      - uses: Swatinem/rust-cache@v2
        with:
          shared-key: ${{ contains(fromJSON('["lint", "cpu", "systems"]'), matrix.part) && matrix.part || 'build' }}
          cache-on-failure: true
      # Downloads. What xtask makes from them takes little time, and so is never stale.
      - uses: actions/cache@v4
        if: matrix.part == 'models' || matrix.part == 'systems'
        with:
          path: ~/.cache/huggingface
          key: hub-${{ hashFiles('xtask/scripts/zoolib/*.py', 'xtask/scripts/decoder.py') }}
          restore-keys: hub-
      # `--all` checks the whole workspace for the other systems, and not a sample.
      - run: .ci/run ${{ matrix.part }} ${{ matrix.part == 'systems' && '--all' || '' }}
      - uses: actions/upload-artifact@v4
        if: matrix.part == 'systems'
        with:
          name: webassembly
          path: target/wasm
          if-no-files-found: error
      # The Rust cache would keep the folders of these without their files.
      - if: always()
        run: cd target && rm -rf conda-packages conformance decoder lavapipe light-jobs mesa npm onnxruntime venv wasm wine zoo

  # On each system itself: the Rust tests that need no GPU, then the wheel and the archive, each tried out.
  native:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # A wheel or an archive needs a libc as new as its builder's, so Linux is an older release.
        system: [ubuntu-22.04, ubuntu-22.04-arm, windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ matrix.system }}
          cache-on-failure: true
      - name: Rust tests
        run: >-
          cargo test --release --locked --no-fail-fast --workspace --exclude xtask --exclude ferrule-backend-vulkan
          --lib --bins --tests -- --skip on_vulkan
      - name: Wheel
        run: python -m pip wheel --no-deps --wheel-dir target/wheels ./bindings/python
      - name: Try the wheel
        shell: bash
        run: |
          python -m pip install target/wheels/*.whl
          python - <<'END'
          import ferrule
          import numpy as np

          session = ferrule.InferenceSession("assets/upscaler.onnx")
          (upscaled,) = session.run(None, {"image": np.full((1, 3, 20, 30), 0.5, np.float32)})
          assert upscaled.shape == (1, 3, 60, 90) and abs(upscaled.mean() - 0.5) < 0.02
          END
      - name: Archive
        run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.system }}
          path: |
            target/wheels/*.whl
            target/dist/*.tar.gz
          if-no-files-found: error
