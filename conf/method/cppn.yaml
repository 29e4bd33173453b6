# Mordvintsev et al. 2018, "Differentiable Image Parameterizations": a small network paints the
# picture, which is smooth and can be drawn at any size.
canvas: cppn
detail: 96
stages: 2
growth: 1.5
steps: [100, 60]
rate: 0.003
betas: [0.8, 0.95]
cooldown: 0.6
soft_gates: 0.25
branches: 0.6
jitter: 16
scale: 0.1
rotate: 6
spike_cap: 3
l2: 0.1
when:
  neuron:
    jitter: 3
