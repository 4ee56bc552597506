"""Record a run's metrics, read them back, and summarise them in reports."""
