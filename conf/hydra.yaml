# Hydra's own settings. rlplug writes the run folder and the log itself.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
  job:
    chdir: false
