# An ordinary file for `ray up`. To turn gputrim on, with your own prices for one node and hour:
#
#   gputrim ray config aws.yaml --price t4-x1=0.53 --price t4-x4=3.91 --price a100-x8=32.77
cluster_name: training
max_workers: 120
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.52.1-py311-gpu  # gputrim needs Python 3.11 or later
  container_name: ray

setup_commands: []

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: {InstanceType: m5.xlarge}
  t4-x1:
    resources: {CPU: 4, GPU: 1, "accelerator_type:T4": 1}
    labels: {ray.io/accelerator-type: T4}
    node_config: {InstanceType: g4dn.xlarge}
  t4-x4:
    resources: {CPU: 48, GPU: 4, "accelerator_type:T4": 1}
    labels: {ray.io/accelerator-type: T4}
    node_config: {InstanceType: g4dn.12xlarge}
  a100-x8:
    max_workers: 2
    resources: {CPU: 96, GPU: 8, "accelerator_type:A100": 1}
    labels: {ray.io/accelerator-type: A100}
    node_config: {InstanceType: p4d.24xlarge}
