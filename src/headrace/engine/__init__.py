"""Plans, schedules, runs and records work. It knows no data format."""
