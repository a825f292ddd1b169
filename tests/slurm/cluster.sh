#!/usr/bin/env bash
# Run a command beside a single-node Slurm of its own:  tests/slurm/cluster.sh COMMAND [ARGUMENT...]
#
# The cluster lives in a temporary folder, listens on loopback only, and is stopped when the
# command ends. It has no authentication, so other users of this machine could run jobs as you.
set -euo pipefail

fail() {
    echo "cluster.sh: $*" >&2
    exit 2
}

(($#)) || fail "give a command to run, such as: sinfo"
PATH=$PATH:/usr/sbin
for program in slurmctld slurmd sbatch python3; do
    command -v $program >/dev/null ||
        fail "$program not found; on Debian: apt install slurmctld slurmd slurm-client python3"
done

# Slurm can bind to every address or to that of the host's name, and to no other.
if [[ $(getent ahostsv4 "$(uname -n)") != 127.* ]]; then
    [[ $(uname -n) != localhost ]] && unshare --uts true 2>/dev/null ||
        fail "the name $(uname -n) must resolve to a loopback address; see /etc/hosts"
    exec unshare --uts bash -c 'hostname localhost && exec "$@"' - "$0" "$@"
fi

folder=$(mktemp -d /tmp/slurm.XXXXXX) # a short path: it holds Unix sockets
export SLURM_CONF=$folder/slurm.conf FLATSHARP_TEST_CLUSTER=$folder
daemons=() command= ready=

stop() {
    trap '' INT TERM HUP
    set +e
    [[ $command ]] && kill "$command" 2>/dev/null && wait "$command"
    if [[ $ready ]]; then # jobs are no children of the daemons, and would outlive them
        scancel --partition=main
        for _ in {1..100}; do
            [[ $(squeue --noheader) ]] || break
            sleep 0.2
        done
    fi
    kill "${daemons[@]}" 2>/dev/null
    for _ in {1..50}; do
        [[ $(jobs -pr) ]] || break
        sleep 0.2
    done
    for pid in $(jobs -pr); do kill -KILL "$pid"; done
    wait
    rm -rf "$folder"
}
trap stop EXIT
trap 'exit 130' INT TERM HUP

read -r controller_port node_port < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(each.getsockname()[1] for each in held))')

mkdir "$folder/state" "$folder/spool"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(uname -n | cut -d. -f1)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
MessageTimeout=30
# Small, so that a handful of runs is split over arrays.
MaxArraySize=2
NodeName=node NodeHostname=$(uname -n | cut -d. -f1) NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES
CONF

# In sessions of their own, so that Ctrl-C leaves them up until the jobs are cancelled.
setsid slurmctld -D >"$folder/slurmctld.log" 2>&1 &
daemons+=($!)
setsid slurmd -D -N node >"$folder/slurmd.log" 2>&1 &
daemons+=($!)

until [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; do
    if ((SECONDS > 120 || $(jobs -pr | wc -l) < 2)); then
        tail -n 20 "$folder"/*.log >&2
        fail "Slurm did not start"
    fi
    sleep 0.2
done
ready=yes

# In the background, because bash runs no trap while a command is in the foreground.
(trap - INT QUIT && exec "$@") <&0 &
command=$!
status=0
wait $command || status=$?
command=
exit $status
