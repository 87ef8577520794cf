# Reads the id of the server's session until the owner says "end" or dies. Then ends every
# process of that session, and removes the folder $1. It runs in a subshell that nobody is the
# parent of, because Ray kills the children of a worker that it stops.
folder=$1
exec 3<&0
(
    trap '' HUP INT TERM
    while read -r announced <&3 && [ "$announced" != end ]; do session=$announced; done

    rounds=0
    while [ -n "$session" ] && [ $((rounds += 1)) -le 200 ]; do
        alive=
        for process in /proc/[0-9]*; do
            read -r stat <"$process/stat" || continue
            set -- ${stat##*) }
            # A process whose main thread is a zombie may still have other threads ($18).
            if [ "$4" = "$session" ] && [ "$1${18}" != Z1 ]; then
                kill -9 "${process#/proc/}"
                alive=yes
            fi
        done
        [ -n "$alive" ] || break
        sleep 0.05
    done
    rm -rf -- "$folder"
) &
