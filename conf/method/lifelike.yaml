# After VITAL (Gorgun et al. 2025): while the unit rises, the layers before it are held to their
# statistics on its best photos. It needs images=.
defaults: [pyramid, _self_]
photo: guide
smallest_size: 192
lifelike: 12
focus: 1
lead: 0.2
when:
  patches: &guided   # the photos keep out the noise, so less is needed to make shapes bold
    noise: 0.15
    spread: 0.3
  pooled: *guided
