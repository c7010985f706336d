# Copy to .github/workflows/engines.yml, with trtkit.toml at the root of the repository.
name: Engines

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail, so that tee hides no exit code

jobs:
  engine:
    strategy:
      fail-fast: false
      matrix:
        gpu: [l4, h100] # the labels of your runners; an engine is for one kind of GPU
        build: [digits-fp16, digits-int8] # the builds in trtkit.toml
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    env:
      BUILD: ${{ matrix.build }}
      BASELINE: baselines/${{ matrix.build }}-${{ matrix.gpu }}.json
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

      # With --backend pinned, a runner that lacks TensorRT fails instead of building for TensorRT-RTX.
      - name: Build, with the accuracy gate
        run: trtkit build --config --only "$BUILD" --backend tensorrt --check-on engine 2>&1 | tee build.txt

      - name: Profile, with the speed gate
        run: |
          if [ -f "$BASELINE" ]; then
            trtkit profile "$BUILD.trt" --save profile.json --markdown profile.md --baseline "$BASELINE" --max-slowdown 5
          else
            echo "::warning::There is no speed gate yet. Commit this job's profile.json as $BASELINE."
            trtkit profile "$BUILD.trt" --save profile.json --markdown profile.md
          fi

      - name: Write the job summary
        if: ${{ !cancelled() }}
        run: |
          {
            printf '## %s\n\n' "$BUILD"
            if [ -f build.txt ]; then sed 's/^/    /' build.txt; echo; fi
            if [ -f profile.md ]; then cat profile.md; fi
          } >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.build }}-${{ matrix.gpu }}
          path: |
            ${{ matrix.build }}.trt
            ${{ matrix.build }}.trt.json
            profile.json
