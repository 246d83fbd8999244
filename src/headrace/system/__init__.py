"""What this machine and this job really have. Calls that only Linux has live here, each with a fallback."""
