"""Device meshes, and the parallelism that is applied to a model from outside."""
