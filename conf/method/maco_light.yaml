# MACO for a CPU: a smaller canvas, and a twentieth of the crops, which stay larger.
defaults: [maco, _self_]
size: 320
rate: 0.5
cooldown: 0.5
steps: 128
views: 3
crop: [0.7, 0.35]
noise: 0.04
uniform_noise: 0.04
