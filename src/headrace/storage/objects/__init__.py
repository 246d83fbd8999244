"""Object storage, through fsspec: paths, requests that are retried, and ranges that are merged and fetched ahead."""
