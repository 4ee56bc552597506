"""Values and plumbing that every package shares."""
