# The tools come from the `lint` extra. `python dev.py lint` runs them on every file.
repos:
  - repo: local
    hooks:
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types_or: [python, pyi] }
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types_or: [python, pyi] }
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh|metal)$
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^bnb_ops, pass_filenames: false }
      - id: clang-tidy
        name: clang-tidy
        entry: python scripts/tidy.py
        language: system
        files: \.(cpp|h)$
        pass_filenames: false
        stages: [pre-push, manual]
