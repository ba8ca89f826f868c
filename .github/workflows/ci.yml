# Tests each push. For a tag such as v0.3.0, it also builds, tests and publishes the packages.
name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  sdist:
    if: startsWith(github.ref, 'refs/tags/v')
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Check that the tag is the package's version
        run: ls "dist/tokenfeed-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  # They are built from the sdist, which proves that it is whole. pyproject.toml has the settings.
  wheels:
    needs: sdist
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
      - if: runner.arch == 'X64'
        uses: mamba-org/setup-micromamba@v2
      # A kernel from nvcc 12 runs under the drivers for CUDA 12 and 13; one from 13 would need 13.
      - if: runner.arch == 'X64'
        name: Install nvcc where pyproject.toml expects it
        run: >-
          micromamba create --yes --prefix /tmp/cuda --override-channels --channel conda-forge
          cuda-nvcc-impl=12.8 cuda-cudart-static=12.8
      - run: pipx run --spec cibuildwheel==4.4.0 cibuildwheel tokenfeed-*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ runner.arch }}
          path: wheelhouse/*.whl

  # PyPI must know this workflow and its environment as a trusted publisher. No token is stored.
  publish:
    needs: [test, wheels]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
