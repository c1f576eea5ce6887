#!/usr/bin/env bash
# demo.sh SPARSEKV [FILE [train options]]: trains with two trainers on two small servers, saves,
# loads the save on three, and checks that the model is the same.
set -euo pipefail

sparsekv=$1
shift
memory=${SPARSEKV_DEMO_MEMORY:-16MiB}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# train SERVERS [train options]
train() {
  "$sparsekv" launch --servers "$1" --trainers 2 --dir "$work/data-$1" --memory "$memory" \
    --save-root "$work" -- "$sparsekv" train "${@:2}"
}

# A few ids are common and most are rare, as in a real log. Each has a hidden effect on the click.
generate_clicks() {
  awk 'function skewed(count) { return int(exp(rand() * log(count))) }
       function effect(id, salt) { return sin(id * 12.9898 + salt) }
       BEGIN {
         srand(1)
         print "label,user,item,site,hour,session"
         for (i = 0; i < 300000; i++) {
           user = skewed(1000000); item = skewed(100000); site = skewed(300); hour = int(rand() * 24)
           logit = effect(user, 1) + effect(item, 2) + effect(site, 3) + effect(user, 4) * effect(item, 5) - 1
           printf "%d,u%d,i%d,s%d,%d,%x\n", (rand() < 1 / (1 + exp(-logit))), user, item, site, hour, int(rand() * 2000000000)
         }
       }'
}

step() { printf '\n== %s\n' "$1"; }

if (($# == 0)); then
  step "Generating 300,000 clicks. They are made up; for real ones, run ./dev demo FILE"
  generate_clicks >"$work/clicks.csv"
  set -- "$work/clicks.csv" --dim 16 --epochs 1 --batch 1024 --lr 0.05
fi

step "Training with two trainers on two servers, each with a memory budget of $memory, and saving"
train 2 "$@" --save checkpoint | tee "$work/trained"

step "Loading the save on three new servers, and evaluating again"
train 3 "$@" --load checkpoint --epochs 0 | tee "$work/loaded"

scores() { grep -Eo ' (AUC|logloss) .*|"(auc|logloss)":[^,]*' "$1"; }
if ! trained=$(scores "$work/trained") || [[ $trained != "$(scores "$work/loaded")" ]]; then
  echo "The scores differ after the load, or there are too few examples to have any." >&2
  exit 1
fi
step "Same AUC on two servers and on three. Done in $SECONDS s."
