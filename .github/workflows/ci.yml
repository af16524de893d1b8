name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      # The real data sets are other people's and are not in the repository, so their tests are left out here.
      - run: bash .ci/run
        env:
          JAXSCATTER_DATA: none
