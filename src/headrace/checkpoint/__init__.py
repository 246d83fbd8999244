"""Writes outputs so that they resume after a kill, and appear all at once."""
