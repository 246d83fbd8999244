"""JSON Lines and CSV, plain or gzip: indexed in one pass, then read block by block."""
