# These hooks use the project's own environment, so they find what .ci/run finds.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ./run ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ./run ruff format --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: mypy
        name: mypy --strict
        entry: ./run mypy --strict src
        language: system
        files: ^(src|typings)/|^pyproject\.toml$
        pass_filenames: false
