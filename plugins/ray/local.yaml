# An ordinary file for `ray up`, for machines of your own that have Python 3.11 and Ray. To turn
# gputrim on:
#
#   gputrim ray config local.yaml
cluster_name: lab

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ray

min_workers: 2
max_workers: 2
