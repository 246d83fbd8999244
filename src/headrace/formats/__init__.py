"""One module for each kind of file that is small enough to need no package."""
