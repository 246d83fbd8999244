"""What users hold. Thin: arguments are checked here and the work is done below."""
