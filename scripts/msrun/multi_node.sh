#!/usr/bin/env bash
# Runs one node's share of a job, with the arguments of MindFormers' msrun_launcher.sh. It fails when a worker fails.
# Ctrl-C, SIGTERM or a hang-up has the whole job save and stop, and the status is then 143.
set -euo pipefail
readonly STOPPED=143 ECHO_SECONDS=2 SAVING='^Saving a checkpoint' SAVED=': stopped on request'

refuse() {
    printf '%s\n' "$@" >&2
    exit 2
}

(($# == 9)) || refuse \
    "usage: $0 \"COMMAND\" WORKERS LOCAL_WORKERS MASTER_ADDR PORT NODE_RANK LOG_DIR JOIN TIMEOUT" \
    "       $0 \"run_dragon.py --config job.yaml\" 16 8 FIRST_NODE_ADDRESS 8118 0 output/msrun_log True 7200" \
    "Run it on every node, each with its own NODE_RANK, counted from 0."
command=$1 workers=$2 local_workers=$3 master_addr=$4 port=$5 node_rank=$6 log_dir=$7 join=$8 timeout=$9

for name in workers local_workers port timeout; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || refuse "${name^^} must be a whole number above 0, but is '${!name%%//*}'."
done
[[ $node_rank =~ ^(0|[1-9][0-9]*)$ ]] || refuse "NODE_RANK must be a whole number, but is '${node_rank%%//*}'."
(((node_rank + 1) * local_workers <= workers)) ||
    refuse "Node $node_rank, with $local_workers workers a node, lies beyond the job's $workers workers."
[[ ${join,,} == true ]] || echo "JOIN is taken as True: without it, msrun reports success even if every worker fails." >&2

# msrun starts its workers with whichever python is on PATH.
command -v msrun >/dev/null || PATH=$(cd "$(dirname "$0")/../.." && pwd)/.venv/bin:$PATH
command -v msrun >/dev/null || refuse "msrun was not found. Run 'make setup', or activate the environment that has it."

words=()
# Quotes inside COMMAND keep their meaning. The shell's own complaint would repeat COMMAND, with any url in it.
"$BASH" -n -c "words=($command)" 2>/dev/null ||
    refuse "COMMAND cannot be split into words. Close its quotes, and quote any word that holds & ; | < > ( or )."
eval "words=($command)"

# msrun starts a scheduler wherever MASTER_ADDR is local. Of several nodes on one machine, only the first may have one.
if ((node_rank)) && [[ $master_addr =~ ^(127\.|localhost$|\[?::1\]?$) ]]; then
    [[ ${words[0]-} =~ ^(python3?|pytest)$ ]] || words=(python "${words[@]}") # as msrun does
    unless_scheduler='import os, sys; os.getenv("MS_ROLE") == "MS_SCHED" or os.execvp(sys.argv[1], sys.argv[1:])'
    words=(python -c "$unless_scheduler" "${words[@]}")
fi

options=(--worker_num "$workers" --local_worker_num "$local_workers" --master_addr "$master_addr" --master_port "$port"
    --node_rank "$node_rank" --log_dir "$log_dir" --cluster_time_out "$timeout" --join True)
logs=()
for ((rank = node_rank * local_workers; rank < (node_rank + 1) * local_workers; rank++)); do
    logs+=("$log_dir/worker_$rank.log")
done
msrun_log=$log_dir/msrun_$node_rank.log
(umask 077 && mkdir -p "$log_dir") && : >"$msrun_log" || refuse "LOG_DIR $log_dir cannot be written."
for log in "${logs[@]}"; do # an earlier job's stop must not pass for this one's
    if grep --quiet --no-messages -e "$SAVING" -e "$SAVED" "$log"; then : >"$log"; fi
done

set +e
trap '' PIPE # the Ctrl-C that stops the job also ends a `| tee`

# Sets `state` and `session`, and fails for a process that has ended.
is_running() {
    local stat
    read -r stat 2>/dev/null <"/proc/$1/stat" && read -r state _ _ session _ <<<"${stat##*) }" && [[ $state != Z ]]
}

# Sorts msrun's children: each worker leads a session, and the scheduler and the logs' `tail`s do not.
find_children() {
    local children=() child
    read -ra children 2>/dev/null <"/proc/$msrun/task/$msrun/children"
    for child in "${children[@]}"; do
        is_running "$child" || continue
        if ((session == child)); then
            unset "helpers[$child]"
            running[child]=1
        else
            helpers[child]=1
        fi
    done
}

has_workers() {
    local worker
    for worker in "${!running[@]}"; do is_running "$worker" || unset "running[$worker]"; done
    ((${#running[@]}))
}

# msrun echoes each process's command, in which a url or a token may stand. It would also die of a closed pipe.
pass_on() {
    local line breaks=${words[*]} hidden=0
    breaks=${breaks//[!$'\n']/}
    while IFS= read -r line || [[ $line ]]; do
        if ((hidden)); then
            ((hidden--))
            continue
        fi
        [[ $line == *" Execute command: "* ]] && line=${line%%" Execute command: "*} hidden=${#breaks}
        printf '%s\n' "$line" 2>/dev/null
    done
}

# msrun answers Ctrl-C by killing its workers, and dies of SIGTERM without them. So it runs where neither reaches it,
# beside this function, which passes the request to the workers. That also happens if the launcher is killed.
supervise() {
    local running=() helpers=() asked=0 forced=0 state session status child
    trap 'asked=1' TERM
    trap 'forced=1' USR1
    exec </dev/null 2>>"$msrun_log" > >(pass_on)
    msrun "${options[@]}" "${words[@]}" &
    local msrun=$!
    while ((!asked)) && is_running $$ && is_running $msrun; do
        find_children
        sleep 0.2
    done
    if is_running $msrun; then
        asked=1
        kill -STOP $msrun # so that it starts no worker unseen
        sleep 0.2
        find_children
        if has_workers; then kill -CONT $msrun; else kill -KILL $msrun; fi
    fi
    has_workers && kill -TERM "${!running[@]}"
    while has_workers; do
        ((forced)) && for child in "${!running[@]}"; do kill -KILL -- "-$child"; done
        find_children
        sleep 0.2
    done
    kill -KILL $msrun 2>/dev/null
    wait $msrun 2>/dev/null
    status=$?
    for child in "${!helpers[@]}"; do
        is_running "$child" && ((session == own_session)) && kill -KILL "$child"
    done
    ((asked)) && return $STOPPED
    return $status
}

ask_to_stop() {
    if [[ -z $asked_at ]]; then
        asked_at=$SECONDS
        kill -TERM "$supervisor"
    elif [[ $1 == INT ]] && ((SECONDS - asked_at > ECHO_SECONDS)); then
        kill -USR1 "$supervisor"
    fi
}

is_running $$
own_session=$session asked_at=
set -m # a process group of its own
supervise &
supervisor=$!
set +m
for name in INT TERM HUP; do
    # shellcheck disable=SC2064
    trap "ask_to_stop $name 2>/dev/null" $name
done
# A signal that interrupts `wait` can make the shell lose the child's status.
while is_running $supervisor; do sleep 0.1; done 2>/dev/null
trap '' INT TERM HUP
wait $supervisor
status=$?
((status)) || exit 0

said() { grep --no-filename --no-messages "$1" "${logs[@]}" | sort --unique | grep .; }
if said "$SAVED" >&2; then # the request may have gone to another node
    exit $STOPPED
elif ((status == STOPPED)) && ! { said "$SAVING" && said ': error: '; } >/dev/null; then
    echo "The job was stopped, and saved nothing more." >&2
    exit $STOPPED
fi
echo "The job failed. Each worker's log is in $log_dir." >&2
said ': error: ' >&2 || cat "$msrun_log" >&2
exit $((status == STOPPED ? 1 : status))
