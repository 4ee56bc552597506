recipe: recipe.yaml
output: out
method: random
trials: 2
prune: false
search:
  optimizer.lr: {min: 1e-4, max: 1e-2, log: true}
  train.global_batch: [2, 4]
