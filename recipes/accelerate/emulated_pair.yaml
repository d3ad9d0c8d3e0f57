# Two nodes of one process each, on one CPU machine. It needs half the memory of emulated_nodes.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP  # on CPU too: MULTI_CPU would start a single process
num_machines: 1
num_processes: 2
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
parallelism_config:
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 1
