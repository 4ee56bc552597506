#!/usr/bin/env bash
# A throwaway Slurm cluster on one machine: munged, slurmctld and one slurmd per
# node, run as the calling user (root or not), with all config and state in DIR.
#
#   exports=$(minislurm.sh up DIR) && eval "$exports"   start, wait until idle
#   minislurm.sh down DIR                               cancel jobs, stop daemons
#
# Needs Debian's: slurmctld slurmd slurm-client munge
#
# Settings, read by `up`:
#   MINISLURM_NODES       nodes, named node1..nodeN                    (2)
#   MINISLURM_CPUS        CPUs each node claims to have                (64)
#   MINISLURM_MEM_MB      memory each node claims to have              (64000)
#   MINISLURM_GPUS        fake GPUs per node, 0 for none               (8)
#   MINISLURM_PORT        slurmctld's port; node i uses PORT+i         (16817)
#   MINISLURM_SRUN_PORTS  ports srun may listen on                     (29750-29799)
#   MINISLURM_KILL_WAIT   seconds between SIGTERM and SIGKILL          (10)
#   MINISLURM_EXTRA_CONF  lines appended to slurm.conf
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() { echo "minislurm: $*" >&2; exit 1; }

# Prints the pid in file $1, if that process is alive and was started for $dir.
live_pid() {
    local pid
    pid=$(cat "$1" 2>/dev/null) || return 1
    grep -qzF -- "$dir/" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}

# wait_for SECONDS COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

is_gone() { ! live_pid "$1" >/dev/null; }
queue_empty() { [[ -z $(timeout 5 squeue -h -o %i 2>/dev/null) ]]; }
nodes_idle() { [[ $(timeout 5 sinfo -h -N -t idle -o '%N %t' 2>/dev/null | sort -u | grep -c 'idle$') == "$nodes" ]]; }

# start NAME COMMAND...: run a foreground daemon, detached, and record its pid.
start() {
    local name=$1
    shift
    setsid "$@" </dev/null >"$dir/log/$name.log" 2>&1 &
    echo $! >"$dir/pid/$name.pid"
}

stop() {
    local pid
    if pid=$(live_pid "$1"); then
        kill "$pid" 2>/dev/null || true
        wait_for 10 is_gone "$1" || kill -KILL "$pid"
    fi
    rm -f "$1"
}

write_config() {
    local port=${MINISLURM_PORT:-16817} gpus=${MINISLURM_GPUS:-8} gres='' bind='' i
    # NoInAddrAny binds to the address of this machine's name, which only gives a
    # working loopback cluster if that is 127.0.0.1 (127.0.1.1 hangs srun).
    if [[ $(getent ahostsv4 "$(uname -n)") == "127.0.0.1 "* ]]; then
        bind=CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
    else
        echo "minislurm: listening on all interfaces (munge key required)" >&2
    fi
    : >"$dir/gres.conf"
    : >"$dir/plugstack.conf"
    # slurmd always loads a cgroup plugin. Autodetection needs a mounted cgroup
    # tree and v2 needs systemd; v1 loads anywhere and is then never used.
    echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
    if ((gpus > 0)); then
        # Slurm drops a GPU that has no File=, but any character device will do.
        for ((i = 0; i < gpus; i++)); do
            ln -sf /dev/null "$dir/dev/gpu$i"
            echo "Name=gpu Type=h100 File=$dir/dev/gpu$i" >>"$dir/gres.conf"
        done
        gres="Gres=gpu:h100:$gpus"
    fi
    {
        cat <<CONF
ClusterName=mini
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
SrunPortRange=${MINISLURM_SRUN_PORTS:-29750-29799}
$bind
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
# A requeued job is held for cred_expire + 1 seconds (default 120).
AuthInfo=socket=$dir/munge/socket,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/state/slurmctld.pid
SlurmdPidFile=$dir/spool/%n.pid
PlugStackConfig=$dir/plugstack.conf
MailProg=$(type -P true)
# No cgroups, no accounting database.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/filetxt
JobCompLoc=$dir/log/jobs.txt
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
# Believe the node lines below, whatever the hardware is.
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
KillWait=${MINISLURM_KILL_WAIT:-10}
ReturnToService=0
CONF
        for ((i = 1; i <= nodes; i++)); do
            echo "NodeName=node$i NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + i))" \
                "CPUs=${MINISLURM_CPUS:-64} RealMemory=${MINISLURM_MEM_MB:-64000} $gres"
        done
        echo "PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP"
        echo "${MINISLURM_EXTRA_CONF:-}"
    } >"$SLURM_CONF"
}

up() {
    local nodes=${MINISLURM_NODES:-2} tool file i
    for tool in munged slurmctld slurmd sinfo; do
        command -v "$tool" >/dev/null || die "$tool is not installed"
    done
    [[ $dir =~ ^[[:alnum:]/._-]+$ ]] || die "slurm.conf cannot hold this path: $dir"
    ((${#dir} <= 70)) || die "path too long for the Unix sockets below it: $dir"
    for file in "$dir"/pid/*.pid; do
        is_gone "$file" || die "already running in $dir"
    done

    mkdir -p "$dir"/{dev,log,munge,pid,spool,state}
    write_config
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge/key")

    trap down EXIT
    # --force: munged otherwise insists on world-searchable parent folders.
    start munged munged --foreground --force --socket="$dir/munge/socket" \
        --key-file="$dir/munge/key" --pid-file="$dir/munge/pid" --seed-file="$dir/munge/seed"
    wait_for 10 test -S "$dir/munge/socket" || die "munged did not start, see $dir/log"
    start slurmctld slurmctld -D -c -f "$SLURM_CONF"
    for ((i = 1; i <= nodes; i++)); do
        mkdir -p "$dir/spool/node$i"
        start "slurmd-node$i" slurmd -D -N "node$i" -f "$SLURM_CONF"
    done
    wait_for 30 nodes_idle || die "nodes did not become idle, see $dir/log"
    trap - EXIT

    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
}

down() {
    local file
    # Jobs first: slurmstepd and its tasks outlive a stopped slurmd.
    if live_pid "$dir/pid/slurmctld.pid" >/dev/null; then
        timeout 5 squeue -h -o %i 2>/dev/null | xargs -r timeout 5 scancel || true
        wait_for 60 queue_empty || echo "minislurm: some jobs are still running" >&2
    fi
    for file in "$dir"/pid/{slurmd-*,slurmctld,munged}.pid; do
        stop "$file"
    done
}

[[ $# == 2 && $1 =~ ^(up|down)$ ]] || die "usage: ${0##*/} up|down DIR"
dir=$(realpath -m -- "$2")
export SLURM_CONF=$dir/slurm.conf
"$1"
