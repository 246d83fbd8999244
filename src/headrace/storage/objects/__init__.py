"""Object storage, through fsspec. Start at `paths.py`, whose `ObjectPath` stands in for a `Path`.

`store.py` and `s3.py` make the requests, and `retries.py` repeats those that fail. `spans.py` merges ranges,
`prefetch.py` fetches them ahead, and `mirror.py` keeps them in a temporary file.
"""
