"""Machine code for decoding: `render.py` turns a table of images into their crops, and `flac.py` reads FLAC."""
