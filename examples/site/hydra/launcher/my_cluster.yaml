# Copy the `site` folder out of the checkout, edit this file, then:
#   baton -m --config-dir ~/site hydra/launcher=my_cluster experiment=hf_wikitext
defaults:
  - submitit_slurm

account: my-lab
partition: gpu-preemptible
qos: null
constraint: null
timeout_min: 240
mem_gb: 128
cpus_per_task: 8
setup:
  - export NCCL_DEBUG=WARN
additional_parameters:
  mail-type: FAIL
