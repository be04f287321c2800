# Hydra's own settings. rlplug writes the run folder and the log itself.
# A folder other than "." in run.dir or sweep.dir is the user's, and stands in for run_dir.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  job:
    chdir: false
