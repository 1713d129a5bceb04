#!/usr/bin/env bash
# Usage: init_host.sh HOSTNAME HOST_DIRECTORY SHARED_DIRECTORY...
# The init process of a simulated host: set up its mounts, then run sshd. HOST_DIRECTORY contains
# its /home, /tmp and /etc files. Each SHARED_DIRECTORY stays visible, read-only, and the
# directory `shared` beside HOST_DIRECTORY is writable as /home/shared.
set -euo pipefail
host_name=$1 host_directory=$2
shift 2

hostname "$host_name"
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
# No daemon on a simulated host may change the real machine's cgroups.
mount -t tmpfs tmpfs /sys/fs/cgroup
mkdir /run/sshd /run/host
mkdir -p "$host_directory/../shared" "$host_directory/home/shared"
mount --bind "$host_directory/../shared" "$host_directory/home/shared"
mount --rbind "$host_directory" /run/host
# A shared directory can be under /home or /tmp, so bind it elsewhere before those are replaced.
for shared_directory in "$@"; do
  mkdir -p "/run/shared$shared_directory"
  mount --bind -o ro "$shared_directory" "/run/shared$shared_directory"
done
for private_path in tmp home etc/passwd etc/shadow etc/hosts; do
  mount --rbind "/run/host/$private_path" "/$private_path"
done
for shared_directory in "$@"; do
  mkdir -p "$shared_directory"
  mount --bind "/run/shared$shared_directory" "$shared_directory"
done

/usr/sbin/sshd -D -e -f /run/host/etc/sshd_config &
wait
