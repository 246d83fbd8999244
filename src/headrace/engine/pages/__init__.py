"""A `Page` goes in, from a run's report or from `headrace explain`, and an HTML file or a Perfetto trace comes out.

Start with `model.py`, which has all that a page can hold.
"""
