#!/usr/bin/env bash
# C3, MAGRPO and MAPPO at one budget of generated tokens. Further arguments go to `rlplug train`.
set -euo pipefail
here=$(dirname "$0")
rlplug train -m experiment="$here/small.yaml" algorithm=magrpo,mappo,c3 seed=0,1,2 run_dir=runs/multiagent resume=true "$@"
rlplug compare runs/multiagent --baseline magrpo --plot "$here/plot.png"
