# The default: a Fourier canvas that grows in three stages, under one small warp a step.
stages: 3
stage_blur: 3
betas: [0.4, 0.9]
cooldown: 0.5

# By what is measured on the layer (docs/methods.md). A key set at the top overrules these.
when:
  linear:   # warps would only smear the kernel, and L2 keeps its shades
    canvas: pixels
    start: [120, 135]
    clip: true
    steps: [0, 0, 24]
    rate: 0.08
    l2: 0.7
  shallow:  # textures, which settle in few steps
    steps: [0, 6, 56]
    growth: 1.2
    rate: 0.55
    decay: 0.65
    knee: 0.01
    chroma: 4
    burnt: 0.05
    jitter: 8
    scale: 0.06
    rotate: 6
  middle:
    steps: [10, 10, 84]
    growth: 1.2
    rate: [0.09, 0.125, 0.22]
    soft_gates: [0.35, 0.1]
    branches: [0.6, 1]
    decay: 0.9
    knee: 0.02
    chroma: 2
    burnt: 0.04
    jitter: 10
    scale: 0.06
    rotate: 6
    tv: 0.035
    spike_cap: 3
  deep:     # fewer steps under wider warps, which keep out the clutter
    steps: [16, 24, 60]
    growth: 1.4
    rate: [0.05, 0.08, 0.12]
    soft_gates: [0.3, 0.15]
    soft_bends: 2.4
    branches: [0.53, 0.65]
    hold_gates: 1
    hold_norm: 1
    hold_attention: 0.7
    centre: 0.5
    spread: 0.2
    decay: 1.0
    knee: 0.015
    chroma: 2
    burnt: 0.03
    jitter: 20
    scale: 0.12
    rotate: 6
    tv: 0.09
    spike_cap: 3
  flat:     # whole objects gain from close-ups and smooth shapes, which would weaken a texture
    steps: [20, 24, 24]
    rate: [0.055, 0.09, 0.125]
    soft_gates: [0.4, 0.26]
    branches: [0.55, 0.64]
    soft_pools: true
    spread: 0.4
    rivals: 0.6
    centre: 0.4
    decay: 1.08
    knee: 0.008
    chroma: 1.4
    jitter: 24
    scale: 0.15
    zoom: 2.2
    rotate: 8
    tv: 0.14
  patches:  # after Ghiasi et al. 2022; the jitter spans two patches, so that no grid forms
    steps: [0, 26, 50]
    growth: 2
    rate: 0.08
    branches: [0.45, 0.7]
    spread: 0.8
    decay: 1.15
    knee: 0.01
    rolloff: 0.2
    chroma: 1.5
    burnt: 0.04
    jitter: 32
    scale: 0.25
    rotate: 10
    colour_shift: 0.15
    noise: 0.4  # LayerNorm hides contrast, so only heavy noise makes bold shapes pay
    noise_fades: true
    tv: 0.1
    spike_cap: 3
  pooled:   # whole objects gain from a quieter recipe, which would weaken a token's textures
    steps: [0, 22, 38]
    rate: 0.11
    branches: [0.61, 0.73]
    spread: 0.7
    chroma: 1.2
    colour_shift: 0.1
    noise: 0.5
    tv: 0.16
  small:    # steps are cheap, and L2 keeps the few pixels from saturating too soon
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
    burnt: 1
    zoom: 1
    rivals: 0
    tv: 0.1
    spike_cap: 0
  neuron:   # a shift would move the pattern off its one position
    jitter: 3
    spread: 0
    zoom: 1
    spike_cap: 0
  fixed:    # for a unit that is tied to places in its input; L2 fades out what it doesn't read
    canvas: pixels
    start: [120, 135]
    clip: true
    steps: [0, 0, 120]
    rate: 0.03
    jitter: 0
    scale: 0
    zoom: 1
    rotate: 0
    colour_shift: 0
    noise: 0
    tv: 0
    l2: 0.1
    spike_cap: 0
    soft_gates: 0
    soft_bends: 0
    soft_pools: false
    branches: 1
    hold_gates: 0
    hold_norm: 0
    hold_attention: 0
    rivals: 0
    spread: 0
    centre: 0
  retry:    # for a unit that moved but didn't rise: plain, careful ascent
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
    soft_bends: 0
    soft_pools: false
    branches: 1
    hold_gates: 0
    hold_norm: 0
    hold_attention: 0
    rivals: 0
    spread: 0
    centre: 0
