# The keys and their defaults are declared in featviz/cli/settings.py and in each feature's keys.py,
# and listed in docs/reference.md. To see them all: python -m featviz --cfg job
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
    dir: ${oc.env:FEATVIZ_SWEEP_LOGS}  # outside the gallery, which is published
    subdir: .
  callbacks:
    slurm_jobs: {_target_: featviz.cli.launchers.SlurmJobs}
