# The tiny recipe's data and schedule, with a model of your own. Run it from the checkout's root.
extends: tiny

model:
  factory: examples/gated_conv.py:GatedConv
  options: {width: 128, layers: 4}
