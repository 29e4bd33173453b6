# For a picture to publish: pyramid with two views a step, and a prior that holds the first layers
# to the statistics of real images. They come from the model's batch norms, or from images=.
stages: 3
stage_blur: 3
betas: [0.4, 0.9]
cooldown: 0.5
closeups: true

# The sections are chosen as for pyramid (docs/methods.md). A key set at the top overrules them.
when:
  linear:
    canvas: pixels
    start: [120, 135]
    clip: true
    steps: [0, 0, 24]
    rate: 0.08
    l2: 0.7
  shallow:
    natural: 0.25
    steps: [0, 12, 64]
    growth: 1.2
    rate: 0.12
    soft_gates: 0.2
    decay: 1.0
    knee: 0.02
    chroma: 2
    jitter: 16
    scale: 0.1
    rotate: 6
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
    knee: 0.02
    chroma: 2
    jitter: 20
    scale: 0.12
    rotate: 6
    tv: 0.04
    spike_cap: 3
  deep:
    natural: 0.25
    views: 2
    steps: [16, 22, 46]
    growth: 1.4
    rate: [0.05, 0.08, 0.12]
    soft_gates: 0.2
    branches: 0.55
    centre: 0.5
    decay: 1.0
    knee: 0.02
    chroma: 2
    jitter: 24
    scale: 0.15
    rotate: 6
    tv: 0.07
    spike_cap: 3
  patches:
    natural: 0.15
    views: 2
    steps: [0, 26, 50]
    growth: 2
    rate: 0.08
    branches: [0.28, 0.55]
    spread: 0.8
    decay: 1.15
    knee: 0.01
    rolloff: 0.2
    chroma: 1.5
    jitter: 32
    scale: 0.25
    rotate: 10
    colour_shift: 0.15
    noise: 0.4
    noise_fades: true
    tv: 0.1
    spike_cap: 3
  pooled:
    steps: [0, 30, 60]
    branches: [0.2, 0.35]
    spread: 0.7
    chroma: 1.2
    colour_shift: 0.1
    noise: 0.5
    tv: 0.16
  small:
    steps: [12, 12, 176]
    growth: 1.2
    rate: 0.18
    soft_gates: [0.2, 0.02]
    branches: [0.7, 1]
    centre: 0
    spread: 0
    decay: 1.2
    jitter: 20
    scale: 0.1
    l2: 0.4
    knee: 0
    tv: 0.1
    spike_cap: 0
  neuron:
    jitter: 3
    spread: 0
    zoom: 1
    spike_cap: 0
  retry:
    canvas: pixels
    start: [112, 143]
    clip: true
    steps: [0, 0, 64]
    rate: 0.006
    jitter: 0
    scale: 0
    zoom: 1
    rotate: 0
    colour_shift: 0
    noise: 0
    tv: 0
    l2: 0
    soft_gates: 0
    branches: 1
    spread: 0
    centre: 0
    natural: 0
