# What the contenders of throughput.py share. It sets the model and the batch.
data:
  sources: {random: written-by-the-benchmark.npy}
  validation: 0
train: {steps: 9}
log: {track_memory: true, report: false}
