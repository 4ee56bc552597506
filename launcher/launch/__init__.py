"""Starting and supervising workers. Imports no torch."""
