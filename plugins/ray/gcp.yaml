# An ordinary file for `ray up`. To turn gputrim on, with your own prices for one node and hour:
#
#   gputrim ray config gcp.yaml --price l4-x1=0.71 --price l4-x4=4.00
cluster_name: training
max_workers: 40
upscaling_speed: 8

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: my-project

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
    node_config:
      machineType: n1-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/my-project/global/images/family/docker-and-nvidia-driver
  l4-x1:
    resources: {CPU: 4, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-4
      disks: *disks
      scheduling: [{onHostMaintenance: TERMINATE}]
  l4-x4:
    resources: {CPU: 48, GPU: 4, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-48
      disks: *disks
      scheduling: [{onHostMaintenance: TERMINATE}]
