# A search cluster on AWS: a CPU head, and GPU workers that start on demand and scale to zero.
# Run `ray up cluster.yaml` in this directory. See docs/cluster.md.

# ---- Settings: replace each FILL_IN. `ray up` fails until you do. ----
metadata:
  fewshot_search:
    format_version: 1
    # These three are outputs of the stack in cluster-access.yaml, which allows SSH from your address only.
    security_group: &security_group FILL_IN
    head_profile: &head_profile FILL_IN
    results_bucket: FILL_IN  # keeps the results when the head is terminated or replaced
    region: &region us-west-2  # the region of the stack
    data: omniglot  # searched when --data is omitted: a built-in dataset name, or a URI of shards
    max_workers: &max_workers 4
    worker_type: &worker_type g5.xlarge
    worker_cpus: &worker_cpus 4  # the CPU and GPU counts must match worker_type
    worker_gpus: &worker_gpus 1
    worker_market: &worker_market {MarketType: spot}  # {} for on-demand instances
# ---- Nothing below needs changing. ----

cluster_name: fewshot
auth_mode: token
auth: {ssh_user: ubuntu}
provider: {type: aws, region: *region, cache_stopped_nodes: false}
max_workers: *max_workers
idle_timeout_minutes: 5
upscaling_speed: *max_workers  # launch all workers together; the default starts with one

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}  # the head runs only the driver
    node_config:
      <<: &common_node_config
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-26.04/latest/ami-id
        # Without a security group, Ray creates one that allows SSH from any address.
        SecurityGroupIds: [*security_group]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.xlarge
      # Without an instance profile, Ray creates one with full access to EC2 and S3.
      IamInstanceProfile: {Name: *head_profile}
  gpu_worker:
    min_workers: 0
    max_workers: *max_workers
    resources: {CPU: *worker_cpus, GPU: *worker_gpus}
    # No instance profile: Ray transfers shards and checkpoints, so workers need no AWS access.
    node_config:
      <<: *common_node_config
      InstanceType: *worker_type
      InstanceMarketOptions: *worker_market

# Only these directories are uploaded to the nodes.
file_mounts:
  ~/fewshot-search/app/data_prep: data_prep
  ~/fewshot-search/app/fsl_models: fsl_models
  ~/fewshot-search/app/pipeline: pipeline
  ~/fewshot-search/app/search_spaces: search_spaces
  ~/fewshot-search/node: scripts/node
rsync_exclude: [__pycache__, .git, .venv, .env, runs, mlruns, mlartifacts, "mlflow.db*"]

setup_commands:
  # A new instance runs automatic updates, which hold apt's locks.
  - cloud-init status --wait || true
  - >-
    for attempt in 1 2 3 4 5 6; do sudo apt-get update -qq &&
    sudo apt-get install -qq -o DPkg::Lock::Timeout=300 python3.14-venv && exit; sleep 10; done; exit 1
  - bash ~/fewshot-search/node/install.sh
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - python -m pipeline.cluster.agent restore
  # If EC2 launches only some of the workers, Ray by default waits ten minutes before it asks again.
  - >-
    ulimit -n 65536; RAY_AUTOSCALER_RECONCILE_REQUEST_STATUS_TIMEOUT_S=45
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # The image's CUDA libraries would shadow those bundled with PyTorch.
  - unset LD_LIBRARY_PATH; ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
