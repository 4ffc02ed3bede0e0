#!/usr/bin/env bash
# Everything that needs a GPU, in the environment of docs/benchmarks.md. It first trains two networks, and it resumes.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest -q
python benchmarks/attacks.py --device cuda --models resnet18 wide_resnet_28_10 --norms linf l2 --out "${1:-gpu.jsonl}"
python benchmarks/audit.py speed --device cuda --groups large
torchrun --nproc-per-node gpu -m unfooled audit "$UNFOOLED_DATA/benchmark-resnet18.safetensors" --data cifar10 --eps 8/255
