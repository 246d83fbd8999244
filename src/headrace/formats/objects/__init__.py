"""Reads records from object storage. The formats' own readers do the decoding; this gets them their bytes."""
