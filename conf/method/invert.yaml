# Mahendran and Vedaldi 2015, "Understanding Deep Image Representations by Inverting Them":
# from noise, match a layer's activations on a photo.
photo: match
whole_layer: true
canvas: spectrum
chroma: 2
steps: 128
cooldown: 0.6
when:
  linear: &early
    decay: 1.1
    knee: 0.005   # broad areas of colour need the lowest frequencies
    rate: 0.04
    betas: [0.8, 0.95]
    jitter: 12
    tv: 0.15
    l2: 0.02
  shallow: *early
  middle: *early
  patches: *early
  deep:   # most of its units are off, so it needs the soft gradient
    knee: 0.01
    rate: 0.06
    betas: [0.4, 0.9]
    soft_gates: [0.25, 0.1]
    branches: [0.6, 0.8]
    jitter: 8
    tv: 0.08
    spike_cap: 3
