# What the contenders of throughput.py share. It sets the model and the batch.
data:
  sources: {random: written-by-the-benchmark.npy}
  validation: 0
train: {steps: 12}
recovery: {hang_timeout_s: 3600}   # A contender is suspended while the others warm up.
log: {track_memory: true, report: false}
