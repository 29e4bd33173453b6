# A trigger that a CPPN paints, after Casper et al. 2023.
canvas: cppn
steps: 160
views: 2
rate: 0.004
betas: [0.8, 0.95]
cooldown: 0.6
soft_gates: 0.25
branches: 0.6
scale: 0.2
rotate: 12
spike_cap: 3
tv: 0.05
l2: 0.2   # fades out what the model ignores, so that the shape stands free
