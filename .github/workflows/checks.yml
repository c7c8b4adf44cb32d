name: checks
on: [push, pull_request]
permissions:
  contents: read
jobs:
  run:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { part: newest, python: "3.12" }
          - { part: colab, python: "3.13" }
          - { part: coming, python: "3.12" }
          - { part: readers, python: "3.11" }
          - { part: llama_cpp, python: "3.12" }
          - { part: cuda, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.part == 'llama_cpp'
        with:
          init-shell: none
      # Lets .ci/offline make its own network namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run ${{ matrix.part }}
