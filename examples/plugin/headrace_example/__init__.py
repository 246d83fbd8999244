"""An example of a package that extends Headrace, with one file for each kind of plug-in.

Headrace imports this module through the entry point in pyproject.toml. Importing each file here registers its class.
"""

from headrace_example import envelope, fasta, mda, sink, winsorize  # noqa: F401
