#!/usr/bin/env bash
# Three methods and three seeds on the default task and model. Further arguments go to `rlplug train`.
set -euo pipefail
here=$(dirname "$0")
rlplug train -m algorithm=grpo,dr_grpo,xdr_grpo seed=0,1,2 \
    trainer.steps=8 trainer.eval_every=4 trainer.checkpoint_every=0 eval.limit=64 \
    tracker=wandb tracker.mode=offline run_dir=runs/baselines resume=true "$@"
rlplug compare runs/baselines --plot "$here/plot.png"
