# Removes what a cluster leaves on the host, once standard input ends. It is a process of its own so that it outlives
# a killed owner. Arguments: the state directory, the cgroup v2 controllers to turn off again, the cgroups.
trap '' HUP INT TERM PIPE
state=$1 borrowed=$2
shift 2
cat

for cgroup; do
    tries=0
    # A cgroup is busy until the kernel has ended its processes.
    while [ -d "$cgroup" ] && ! find "$cgroup" -depth -type d -delete 2>/dev/null; do
        tries=$((tries + 1))
        if [ "$tries" -gt 1200 ]; then
            echo "testbed: cannot remove $cgroup" >&2
            break
        fi
        sleep 0.1
    done
done

# Loop devices belong to no namespace. The test driver's disks clear themselves once nothing has them open, but an agent
# keeps each open with a second loop device, which is made to outlive the agent.
for image in "$state"/fs/var/lib/kubelet/plugins/*/*.disk; do
    [ -f "$image" ] || continue
    for disk in $(losetup --noheadings --output NAME --associated "$image"); do
        losetup --detach "$disk" $(losetup --noheadings --output NAME --associated "$disk")
    done
done

# The kernel refuses while another cluster, or anyone else, has come to depend on the controller.
for controller in $borrowed; do
    echo "-$controller" 2>/dev/null >/sys/fs/cgroup/cgroup.subtree_control
done
rm -rf --one-file-system "$state"
