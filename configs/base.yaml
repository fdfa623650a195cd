# The schema, and a Hydra that leaves the run directory and the log to Baton.
defaults:
  - schema
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${baton.log_dir:${log_dir}}/submissions/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: .
  job:
    name: baton
    chdir: false
  help:
    app_name: baton
    template: |
      Groups, chosen as GROUP=OPTION:

      $APP_CONFIG_GROUPS
      --cfg job prints every key. --hydra-help lists Hydra's own flags.
