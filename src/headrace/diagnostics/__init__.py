"""Says why a command, or a machine, is slow."""
