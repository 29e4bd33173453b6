# The well-known blog recipe: Adam straight on the pixels, growing from 56 to 416 px.
canvas: input       # the pixels in the model's normalized space, at ImageNet's scale
start: [150, 180]   # uniform noise, of 255
start_size: 56
stages: 12
growth: 1.2
steps: 20           # in each stage
rate: 0.1
weight_decay: 1.0e-6
normalize: false    # the raw gradient, which the weight decay is added to
upsample: opencv    # cubic
stage_blur: 5       # a box
