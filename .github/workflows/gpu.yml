name: GPU

# It needs a self-hosted runner with an NVIDIA GPU, so it runs on request and never for a pull request.
on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    name: Test on a real GPU
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      # Without a GPU, the tests would run on the double and pass.
      - run: nvidia-smi
      - run: make setup
      - name: Check the GPU, and time spilling
        shell: bash
        run: |
          echo '```text' >>"$GITHUB_STEP_SUMMARY"
          .venv/bin/torcharena doctor --gpu | tee -a "$GITHUB_STEP_SUMMARY"
      - run: make test-cuda
        if: ${{ !cancelled() }}
      - run: .venv/bin/python benches/device_overhead.py
        if: ${{ !cancelled() }}
