# A search cluster on your own machines, accessed over SSH.
# Run `ray up cluster-local.yaml` in this directory. docs/cluster.md lists the requirements.

# ---- Settings: replace each placeholder that starts with FILL_IN. ----
metadata:
  fewshot_search:
    format_version: 1
    head_ip: &head_ip FILL_IN_head_ip  # the head runs only the driver
    worker_ips: &worker_ips [FILL_IN_worker_ips]
    ssh_user: &ssh_user FILL_IN_ssh_user
    # Ray copies this key to the head. Use a key that is authorized only on these machines.
    ssh_private_key: &ssh_private_key FILL_IN_ssh_private_key
    data: omniglot  # searched when --data is omitted: a built-in dataset name, a URI, or a path on the head
    worker_cpus: 4  # the number of CPUs to use on each worker
    worker_gpus: 1  # 0 to train on CPUs
# ---- Nothing below needs changing. ----

cluster_name: fewshot-local
auth_mode: token
auth: {ssh_user: *ssh_user, ssh_private_key: *ssh_private_key}
provider: {type: local, head_ip: *head_ip, worker_ips: *worker_ips}

# Only these directories are uploaded to the nodes.
file_mounts:
  ~/fewshot-search/app/data_prep: data_prep
  ~/fewshot-search/app/fsl_models: fsl_models
  ~/fewshot-search/app/pipeline: pipeline
  ~/fewshot-search/app/search_spaces: search_spaces
  ~/fewshot-search/node: scripts/node
rsync_exclude: [__pycache__, .git, .venv, .env, runs, mlruns, mlartifacts, "mlflow.db*"]

setup_commands:
  - bash ~/fewshot-search/node/install.sh

head_start_ray_commands:
  - ray stop
  # The local provider cannot declare worker resources, so they are passed to `ray start`
  # through this file. The head copies its directory to each worker.
  - python -m pipeline.cluster.agent worker-options > ~/fewshot-search/node/worker_options
  # Autoscaler v2 never starts this provider's workers.
  - >-
    ulimit -n hard; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --num-cpus=0 --num-gpus=0
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # A log monitor process would keep running after `ray down`.
  - >-
    ulimit -n hard; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    --include-log-monitor=false $(cat ~/fewshot-search/node/worker_options)
