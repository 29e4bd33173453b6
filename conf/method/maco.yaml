# Fel et al. 2023, "MAgnitude Constrained Optimization", with Xplique's settings. Meant for a GPU.
canvas: phase
size: 512
decay: 1.65         # an analytic stand-in for the mean magnitude of natural images
knee: 0.012         # without it, a few broad clouds take nearly all the contrast
rolloff: 0.25
contrast: 1.3
optimizer: nadam
# Xplique's rate is 1.0, on a phase that it standardizes, which soon shrinks the steps. On the plain
# phase, 1.0 lets the last, tiny crops erase what the large ones drew.
rate: 0.15
cooldown: 1.0
steps: 256
views: 32
crop: [0.5, 0.05]
noise: 0.08
uniform_noise: 0.08
transparency: true
