"""Sources, the token cache and the order of samples. Imports no torch."""
