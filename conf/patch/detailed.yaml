# A trigger on a Fourier canvas, which finds fine marks that a CPPN misses.
canvas: spectrum
steps: 100
views: 2
rate: 0.1
betas: [0.6, 0.95]
cooldown: 0.6
soft_gates: 0.25
branches: 0.6
decay: 1.2
chroma: 3
scale: 0.2
rotate: 12
spike_cap: 3
tv: 0.2
l2: 0.12
