"""Which model a recipe means, and the runs and Hugging Face models that it takes weights or lessons from."""
