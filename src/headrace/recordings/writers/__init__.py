"""One sink for each format that recordings are written to. `choosing` picks one from the name."""
