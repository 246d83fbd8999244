"""Folders of images or audio, in which each file is one row.

`listing.py` lists the files, and tells such a folder from one of tables. `layout.py` reads splits and classes from the
names, and `metadata.py` reads the tables that describe the files. `source.py` gives the rows to a pipeline.
"""
