"""Keeps a user's function giving what a plain loop gives, wherever it runs.

A function's state is every value that it can reach: its closure, its globals, its attributes and its modules' own.
Nothing is shared between workers unless it is known not to change, and no result is used until its worker has shown
that the state was the one that a loop would have had. Start with `engine/guard.py`, which decides that from these:

    snapshot.py   finds a function's variables, and digests them to tell whether they have changed.
    copies.py     gives each thread its own copy, and each process the user's modules as the script left them.
    values.py     says which values are safe to share, and copies items and results that would alias.
    draws.py      keys the global random generators by item.
"""
