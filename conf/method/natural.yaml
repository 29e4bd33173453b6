# For a calmer picture: pyramid with two views a step, and a prior that holds the first layers
# to the statistics of real images. They come from the model's batch norms, or from images=.
defaults: [pyramid, _self_]
closeups: true
when:
  shallow:
    natural: 0.25
    steps: [0, 12, 64]
    rate: 0.12
    soft_gates: 0.2
    decay: 1.0
    knee: 0.02
    chroma: 2
    jitter: 16
    scale: 0.1
    tv: 0.04
  middle:
    natural: 0.25
    views: 2
    steps: [16, 22, 46]
    growth: 1.3
    rate: [0.05, 0.08, 0.12]
    soft_gates: [0.3, 0.15]
    branches: [0.6, 0.8]
    decay: 1.0
    jitter: 20
    scale: 0.12
    tv: 0.04
  deep:
    natural: 0.25
    views: 2
    steps: [16, 22, 46]
    soft_gates: 0.2
    branches: 0.55
    jitter: 24
    scale: 0.15
    tv: 0.07
  patches:
    natural: 0.15
    views: 2
  fixed:
    natural: 0
  retry:
    natural: 0
