name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # A runner's disk cannot keep seven unpacked torches.
  UV_NO_CACHE: "1"

jobs:
  checkout:
    name: Test and lint the checkout
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: make test test-cuda
      - run: make lint lint-workflows docs

  sanitize:
    name: Test under Memcheck
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: make sanitize

  wheels:
    name: Build the wheels
    runs-on: ubuntu-24.04
    outputs:
      cells: ${{ steps.matrix.outputs.cells }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - run: make --jobs 2 wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
      - id: matrix
        run: echo "cells=$(make --silent show-matrix | jq --raw-input --compact-output 'split(" ")')" >>"$GITHUB_OUTPUT"

  matrix:
    name: Test ${{ matrix.cell }}
    needs: wheels
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.wheels.outputs.cells) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: make test-wheels MATRIX="$CELL"
        env:
          CELL: ${{ matrix.cell }}

  install:
    name: Install from ${{ matrix.source }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        source: [wheel, sdist, git]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: ./.github/actions/prepare
      - run: make test-install TORCHES=2.15 INSTALLS=${{ matrix.source }}

  release:
    name: Attach the wheels to a draft release
    if: github.ref_type == 'tag'
    needs: [checkout, sanitize, matrix, install]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
