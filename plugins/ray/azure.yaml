# An ordinary file for `ray up`. To turn gputrim on, with your own prices for one node and hour:
#
#   gputrim ray config azure.yaml --price t4-x1=0.53 --price t4-x4=4.35
cluster_name: training
max_workers: 40
upscaling_speed: 8

provider:
  type: azure
  location: westus2
  resource_group: ray-cluster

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
      azure_arm_parameters: &machine
        vmSize: Standard_D4s_v3
        imagePublisher: microsoft-dsvm
        imageOffer: ubuntu-2204
        imageSku: 2204-gen2
        imageVersion: latest
  t4-x1:
    resources: {CPU: 4, GPU: 1, "accelerator_type:T4": 1}
    node_config:
      azure_arm_parameters: {<<: *machine, vmSize: Standard_NC4as_T4_v3}
  t4-x4:
    resources: {CPU: 64, GPU: 4, "accelerator_type:T4": 1}
    node_config:
      azure_arm_parameters: {<<: *machine, vmSize: Standard_NC64as_T4_v3}
