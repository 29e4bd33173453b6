# The keys and their defaults are declared in featviz/cli/settings.py, and listed in
# docs/reference.md. To see them all: python -m featviz --cfg job
defaults:
  - featviz_keys
  - _self_
  - method: pyramid
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null  # run.json holds the settings
  job:
    name: featviz
    chdir: false
  run:
    dir: .
  sweep:
    dir: ${featviz.out:}/.hydra/${now:%Y-%m-%d_%H-%M-%S}_${oc.env:FEATVIZ_COMMAND,0}
    subdir: .
