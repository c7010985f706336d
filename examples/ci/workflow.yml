# Copy to .github/workflows/engines.yml, with trtkit.toml at the root of the repository.
name: Engines

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  list:
    runs-on: ubuntu-latest # listing needs no GPU, model or data
    outputs:
      builds: ${{ steps.list.outputs.builds }}
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install "$(grep -i '^trtkit' requirements.txt)"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - id: list
        run: |
          trtkit build --config --list --backend tensorrt --json > list.json
          echo "builds=$(jq -c '[.result.include[] | {name, engine}]' list.json)" >> "$GITHUB_OUTPUT"

  engine:
    needs: list
    strategy:
      fail-fast: false
      matrix:
        gpu: [l4, h100] # the labels of your runners; an engine is for one kind of GPU
        build: ${{ fromJSON(needs.list.outputs.builds) }}
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    env:
      BUILD: ${{ matrix.build.name }}
      ENGINE: ${{ matrix.build.engine }}
      BASELINE: baselines/${{ matrix.build.name }}-${{ matrix.gpu }}.json
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true

      # requirements.txt pins trtkit, and the TensorRT that will load the engines.
      - name: Install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -r requirements.txt
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"

      - name: Describe the runner
        run: trtkit doctor --backend tensorrt

      # On this runner, the key covers all that would make trtkit build again: its GPU and TensorRT too.
      - name: Find the engine's key
        id: key
        run: |
          trtkit build --config --only "$BUILD" --backend tensorrt --check-on engine --list --json > list.json
          echo "key=$(jq -r '.result.include[0].key // empty' list.json)" >> "$GITHUB_OUTPUT"

      - uses: actions/cache@v4
        if: ${{ steps.key.outputs.key != '' }}
        with:
          key: engine-${{ matrix.build.name }}-${{ steps.key.outputs.key }}
          path: |
            ${{ matrix.build.engine }}
            ${{ matrix.build.engine }}.json

      # With --backend pinned, a runner that lacks TensorRT fails instead of building for TensorRT-RTX.
      - name: Build, with the accuracy gate
        run: trtkit build --config --only "$BUILD" --backend tensorrt --check-on engine --markdown "$GITHUB_STEP_SUMMARY"

      - name: Profile, with the speed gate
        run: |
          if [ -f "$BASELINE" ]; then
            trtkit profile "$ENGINE" --save profile.json --markdown "$GITHUB_STEP_SUMMARY" --baseline "$BASELINE" --max-slowdown 5
          else
            echo "::warning::There is no speed gate yet. Commit this job's profile.json as $BASELINE."
            trtkit profile "$ENGINE" --save profile.json --markdown "$GITHUB_STEP_SUMMARY"
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.build.name }}-${{ matrix.gpu }}
          path: |
            ${{ matrix.build.engine }}
            ${{ matrix.build.engine }}.json
            profile.json
