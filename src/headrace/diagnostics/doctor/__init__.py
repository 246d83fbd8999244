"""`headrace doctor`: what this job may use, and how fast its transport and storage are."""
