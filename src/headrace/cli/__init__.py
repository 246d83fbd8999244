"""The `headrace` command. `main.py` parses the words, and hands them to the file that is named after the subcommand.

Each such file has a `SUMMARY`, `add_arguments(parser)` and `run(given)`, which returns the exit code.
"""
