"""The planner: memory, speed and cost of a recipe on given hardware. Imports no torch."""
