"""Copied, with system/stacks.py, to where the command's interpreters find them. They import nothing of Headrace."""
