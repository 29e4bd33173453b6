# After VITAL (Gorgun et al. 2025): while the unit rises, the layers before it are held to their
# statistics on its best photos. It needs images=.
defaults: [pyramid, _self_]
photo: guide
smallest_size: 192
lifelike: 12
focus: 1
lead: 0.2
when:   # matching statistics takes more steps at the full size
  flat: {steps: [16, 24, 44], growth: 1.3, rate: [0.05, 0.08, 0.12]}
  pooled: {steps: [0, 30, 60], rate: 0.08}
