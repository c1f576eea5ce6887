#!/usr/bin/env bash
# demo.sh SPARSEKV [FILE [train options]]: trains on two small servers, saves, loads the save on
# three, and checks that the model is the same.
set -euo pipefail

sparsekv=$1
shift
memory=${SPARSEKV_DEMO_MEMORY:-16MiB}
work=$(mktemp -d)
servers=()

stop_servers() {
  ((${#servers[@]} > 0)) || return 0
  kill "${servers[@]}" 2>/dev/null || true
  wait "${servers[@]}" || true
  servers=()
}
trap 'stop_servers; rm -rf "$work"' EXIT

# Sets $store.
start_servers() {
  local count=$1 index name line addresses=()
  for ((index = 0; index < count; index++)); do
    name=$work/server-$index-of-$count
    mkfifo "$name.out"
    "$sparsekv" serve --dir "$name" --memory "$memory" --listen 127.0.0.1:0 --index "$index" \
      --count "$count" --save-root "$work" >"$name.out" 2>"$name.log" &
    servers+=($!)
    read -r -t 60 line <"$name.out" || { cat "$name.log" >&2 && exit 1; }
    addresses+=("${line#listening on }")
  done
  store=grpc://$(IFS=, && echo "${addresses[*]}")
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

step "Training on two servers, each with a memory budget of $memory"
start_servers 2
"$sparsekv" train "$@" --store "$store" | tee "$work/trained"

step "Saving"
"$sparsekv" save "$store" checkpoint
stop_servers

step "Loading the save on three new servers, and evaluating again"
start_servers 3
"$sparsekv" train "$@" --store "$store" --load checkpoint --epochs 0 | tee "$work/loaded"

scores() { grep -Eo '^(AUC|logloss) .*|"(auc|logloss)":[^,]*' "$1"; }
if ! trained=$(scores "$work/trained") || [[ $trained != "$(scores "$work/loaded")" ]]; then
  echo "The scores differ after the load, or there are too few examples to have any." >&2
  exit 1
fi
step "Same AUC on two servers and on three. Done in $SECONDS s."
