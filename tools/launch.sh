#!/usr/bin/env bash
# Usage: launch.sh PROCESSES SCRIPT [ARGUMENTS]. Shared by dist_train.sh and dist_test.sh.
set -euo pipefail
tools=$(dirname "$0")
python=${PYTHON:-python}
# After `make`, the checkout's own environment serves without being activated.
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $tools/../.venv/bin/python ]] &&
    ! command -v mmdet-uncertainty >/dev/null; then
    python=$tools/../.venv/bin/python
fi
exec "$python" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$1" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$tools/$2" "${@:3}" --launcher pytorch
