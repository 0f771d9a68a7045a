#!/bin/bash
# two_hosts.sh FAULT COMMAND...: runs COMMAND as one MPI rank on each of two hosts. FAULT is none, death or stall.
#
# Start it under `unshare --user --map-root-user --net --uts`. The hosts are then network namespaces that reach nothing but each
# other: through one cable for the launcher, and one for the ranks.
set -euo pipefail
fault=$1
shift
PATH=$PATH:/usr/sbin:/sbin

unshare --net --uts sleep 200 &
second=$!
trap 'kill $second' EXIT
until [[ $(readlink /proc/$second/ns/uts) != $(readlink /proc/$$/ns/uts) ]]; do sleep 0.05; done
there() { nsenter --target $second --net --uts "$@"; }

hostname first
there hostname second
ip link set lo up
there ip link set lo up
for cable in 0 1; do
    ip link add cable$cable type veth peer name cable$cable netns $second
    ip address add 10.0.$cable.1/24 dev cable$cable
    there ip address add 10.0.$cable.2/24 dev cable$cable
    ip link set cable$cable up
    there ip link set cable$cable up
done

# What mpirun calls in place of ssh.
printf '#!/bin/sh\nshift\nexec nsenter --target %s --net --uts sh -c "$*"\n' $second >login
chmod +x login
mpirun --allow-run-as-root --timeout 120 --host 10.0.0.1,10.0.0.2 --bind-to none --mca plm_rsh_agent "$PWD/login" \
    --mca oob_tcp_if_include cable0 --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include cable1 \
    -x FERRULE_MPI_TIMEOUT -x FERRULE_CACHE_DIR "$@" &
launcher=$!

if [[ $fault != none ]]; then
    # The ranks are at work once a megabyte has passed between them.
    while kill -0 $launcher && (($(awk '$1 == "cable1:" { print $2 }' /proc/net/dev) < 1000000)); do sleep 0.05; done
fi
case $fault in
death) pkill -KILL --ns $second --nslist net --exact "$(basename "$1")" ;;
# Packets for the second host now go to an address that nobody has, so no error ever comes back.
stall) ip neighbour replace 10.0.1.2 lladdr 02:00:00:00:00:99 dev cable1 ;;
esac
wait $launcher
