"""ArrayRecord files: a batched reader of our own, and the official library for writing and for transposed chunks."""
