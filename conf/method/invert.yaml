# Mahendran and Vedaldi 2015, "Understanding Deep Image Representations by Inverting Them":
# from noise, match a layer's activations on a photo.
photo: match
whole_layer: true
canvas: spectrum
decay: 1.1
knee: 0.005   # broad areas of colour need the lowest frequencies
chroma: 2
steps: 128
rate: 0.04
betas: [0.8, 0.95]
cooldown: 0.6
jitter: 12
tv: 0.15
l2: 0.02
