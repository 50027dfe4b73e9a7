#!/bin/bash
# Runs a command beside a real two-node SLURM cluster, in a network namespace that has only loopback.
# It needs root, and Debian's slurm-wlm, munge and iproute2.
#
#     tests/cluster.sh sinfo
set -euo pipefail

if [ -z "${QMTL_IN_NAMESPACE:-}" ]; then
    QMTL_IN_NAMESPACE=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, no name resolves

dir=$(mktemp -d)
chmod 755 "$dir"
host=$(hostname -s)
export SLURM_CONF=$dir/slurm.conf MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=4000
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=4000
PartitionName=p Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
CONF
mkdir "$dir/state" "$dir/n1" "$dir/n2"
(umask 077; head -c 128 /dev/urandom > "$dir/munge.key")

stop() {
    scancel --signal=KILL --full --user=root 2>/dev/null || true
    for _ in $(seq 20); do [ -n "$(squeue -h 2>/dev/null)" ] && sleep 0.5 || break; done
    # shellcheck disable=SC2046
    kill $(jobs -p) 2>/dev/null || true
    wait
    rm -rf "$dir"
}
trap stop EXIT

munged --foreground --force --key-file="$dir/munge.key" --socket="$dir/munge.sock" \
    --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed" >"$dir/daemons.log" 2>&1 &
for _ in $(seq 100); do [ -S "$dir/munge.sock" ] || sleep 0.1; done
slurmctld -D -c >>"$dir/daemons.log" 2>&1 &
slurmd -D -N n1 >>"$dir/daemons.log" 2>&1 &
slurmd -D -N n2 >>"$dir/daemons.log" 2>&1 &
for _ in $(seq 100); do [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 2 ] && break; sleep 0.2; done
[ "$(sinfo -h -t idle -o %D)" = 2 ] || { cat "$dir/daemons.log" >&2; exit 1; }

"$@"
