"""The compiled code that several steps share. A kernel that only one step uses is in that step's file."""
