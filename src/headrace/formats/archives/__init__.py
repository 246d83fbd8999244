"""Tars and zips of samples, in WebDataset's convention: files that share a name up to its first dot are one row.

`tar.py` and `zip.py` each list an archive's members and fetch their bytes. `samples.py` groups members into rows and
decodes them, and is the file to open first. `writer.py` makes a tar of any table.
"""
