"""Decodes the images and the audio that rows hold as files, into arrays.

Start with `images.py` or `audio.py`, which are the stages of `decode_image` and `decode_audio`. `columns.py` finds the
file in a row, and `crops.py` chooses the part of an image. `kernels/` does the heavy work without the GIL.
"""
