# After lucid's caricatures (Olah and Schubert 2018): from noise, push a layer along its own
# activations on a photo, so that what it sees there is exaggerated.
photo: exaggerate
whole_layer: true
stages: 2
growth: 1.4
steps: [30, 70]
rate: [0.06, 0.08]
betas: [0.4, 0.9]
cooldown: 0.5
soft_gates: [0.25, 0.15]
branches: 0.7
decay: 1.0
knee: 0.01
chroma: 2
jitter: 16
scale: 0.06
rotate: 4
tv: 0.1
spike_cap: 3
