# Reads lines until the owner says "end" or dies. Each is the id of a server's session, or empty
# when that server is to end. Then ends the last session too, and removes the folder $1. It runs in
# a subshell that nobody is the parent of, because Ray kills the children of a worker that it stops.
folder=$1
exec 3<&0
read -r own_id _ </proc/self/stat

end_session() {
    [ -n "$session" ] || return
    # The /proc of another PID namespace knows processes by other ids than `kill` does.
    if [ "$own_id" != $$ ]; then
        kill -9 "-$session"
        return
    fi
    rounds=0
    while [ $((rounds += 1)) -le 200 ]; do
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
}

(
    trap '' HUP INT TERM
    while read -r announced <&3 && [ "$announced" != end ]; do
        [ -n "$announced" ] || end_session
        session=$announced
    done
    end_session
    rm -rf -- "$folder"
) &
