# The most exciting input (Walker et al. 2019): the true gradient, no warps, and a budget of contrast.
canvas: budget
steps: 100
rate: 0.5      # of the budget, at each step
betas: [0.5, 0]
cooldown: 1
