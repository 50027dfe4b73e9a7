#!/bin/bash
# Runs a command on the login host of a real SLURM cluster. Its hosts n1 to n4 are namespaces, each with its own name,
# address and processes, joined by a bridge that leads nowhere else. They share this machine's files, and all end with
# the command. It needs root, and Debian's slurm-wlm, munge and iproute2.
#
#     tests/cluster.sh sinfo
#
# Inside, `tests/cluster.sh crash n2` kills a host and `tests/cluster.sh boot n2` starts it again.
# `ip link set n2 down` cuts its link. `ip link set n2 type bridge_slave isolated on` parts it from others so marked.
set -euo pipefail
self=$(realpath "$0")
nodes=(n1 n2 n3 n4)
net=192.0.2

serve() {  # what every host runs
    hostname "$1"
    mount -t tmpfs -o mode=755 tmpfs "$QMTL_CLUSTER/local"
    (cd "$QMTL_CLUSTER/local" && munged --force --key-file="$QMTL_CLUSTER/munge.key" --socket="$PWD/munge.sock" \
        --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log")
    slurmd -D -c -b >>"$QMTL_CLUSTER/$1.log" 2>&1 &
}

boot() {
    ip link set "$1" up
    setsid nsenter --net="$QMTL_CLUSTER/$1.net" unshare --uts --pid --mount-proc --kill-child "$self" host "$1" \
        >>"$QMTL_CLUSTER/$1.log" 2>&1 </dev/null &
    echo $! >"$QMTL_CLUSTER/$1.pid"
    disown
}

case "${QMTL_CLUSTER:+inside}:${1:-}" in
inside:boot) boot "$2"; exit ;;
inside:crash) ip link set "$2" down; kill -KILL "$(cat "$QMTL_CLUSTER/$2.pid")"; exit ;;
inside:host) serve "$2"; wait; exit ;;
inside:login) shift ;;
*)
    QMTL_CLUSTER=$(mktemp -d)
    export QMTL_CLUSTER
    trap 'rm -rf "$QMTL_CLUSTER"' EXIT
    unshare --net --uts --pid --mount-proc --kill-child "$self" login "$@"
    exit ;;
esac

dir=$QMTL_CLUSTER
chmod 755 "$dir"
mkdir "$dir/local" "$dir/state"
touch "$dir/gpu0" "$dir/gpu1"  # SLURM hands these out as it would GPUs
(umask 077; head -c 128 /dev/urandom >"$dir/munge.key")
export SLURM_CONF=$dir/slurm.conf
echo "NodeName=n[1-4] Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$dir/local/munge.sock,cred_expire=5  # by default, a requeued job waits two minutes
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/local/spool
SlurmctldPidFile=$dir/local/slurmctld.pid
SlurmdPidFile=$dir/local/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdTimeout=30
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-4] CPUs=2 RealMemory=4000 Gres=gpu:2
NodeName=login CPUs=2 RealMemory=4000
PartitionName=normal Nodes=n[1-4] Default=YES GraceTime=120
PartitionName=urgent Nodes=n[1-4] PriorityTier=2 PreemptMode=OFF
PartitionName=login Nodes=login  # for jobs that must reach a test's server on loopback
CONF

ip link set lo up
ip link add name switch up type bridge
ip address add "$net.100/24" dev switch
printf '127.0.0.1 localhost\n%s login\n' "$net.100" >"$dir/hosts"
for node in "${nodes[@]}"; do
    echo "$net.${node#n} $node" >>"$dir/hosts"
    touch "$dir/$node.net"
    ip link add name "$node" master switch type veth peer name eth0
    unshare --net="$dir/$node.net" true
    ip link set eth0 netns "$dir/$node.net"
    nsenter --net="$dir/$node.net" sh -ec "ip link set lo up; ip address add $net.${node#n}/24 dev eth0; ip link set eth0 up"
done
mount --bind "$dir/hosts" /etc/hosts

serve login
slurmctld -D -c >>"$dir/slurmctld.log" 2>&1 &
for node in "${nodes[@]}"; do boot "$node"; done
idle() { [ "$(sinfo -h -p normal,login -t idle -N -o %t 2>/dev/null | grep -cx idle)" = 5 ]; }
for _ in $(seq 300); do idle && break; sleep 0.2; done
idle || { tail "$dir"/*.log >&2; exit 1; }

"$@"
