# Train on spot machines with SkyPilot, which replaces them after a pre-emption. From a checkout:
#   pretrain prepare --recipe 1b --set data.cache=s3://bucket/token-cache
#   sky jobs launch examples/skypilot.yaml --env RUN_URL=s3://bucket/runs/1b --env CACHE_URL=s3://bucket/token-cache \
#       --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
name: pretrain
num_nodes: 2
workdir: .

resources:
  accelerators: H100:8
  use_spot: true
  disk_size: 1000
  job_recovery:
    recover_on_exit_codes: [75]     # saved and stopped, as after TERM

envs:
  RUN_URL: null
  CACHE_URL: null
  AWS_REGION: us-east-1
secrets:
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

setup: |
  set -e
  uv venv --allow-existing --seed --python 3.11 ~/pretrain
  source ~/pretrain/bin/activate
  python -m launcher.driver "$(sed -n 's/^torch==//p' constraints.txt)"
  pip install --constraint constraints.txt torch
  pip install --constraint constraints.txt '.[bucket]'

# The number of nodes, each one's rank and the head's address come from SkyPilot's variables.
run: |
  source ~/pretrain/bin/activate
  exec pretrain run --recipe 1b --set checkpoint.remote="$RUN_URL" --set data.cache="$CACHE_URL"
