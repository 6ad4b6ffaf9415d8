# A Ray cluster on AWS, for `ray up cluster/launcher.yaml`. Replace each YOUR_ value, here and in head-policy.json.
# The machine image needs Docker, NVIDIA's container toolkit and driver 580 or later.
cluster_name: reid
auth_mode: token # `ray up` copies ~/.ray/auth_token to every node, and creates it if necessary.
max_workers: 4
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu # Must have uid 1000, like the image's user, who has to read the mounted token.
docker:
  image: YOUR_REGISTRY/reid:latest
  container_name: reid
  run_options:
    - --ulimit nofile=65536:65536
    - --env REID_WORKSPACE=s3://YOUR_BUCKET/reid-workspace
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all # Ray passes only --runtime=nvidia, which exposes no GPU without this.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The head runs the driver and no trials.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: YOUR_MACHINE_IMAGE
      # The head launches the workers. Its role needs head-policy.json, besides access to the bucket.
      IamInstanceProfile: {Name: YOUR_HEAD_ROLE}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}
  gpu:
    min_workers: 0 # Workers start when trials wait, and stop when idle.
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: YOUR_MACHINE_IMAGE
      IamInstanceProfile: {Name: YOUR_WORKER_ROLE} # Needs only access to the bucket.
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
# The Docker image has all dependencies. These empty lists disable Ray's default `pip install` commands.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
