"""One module for each format that recordings are read from. `opening` chooses between them."""
