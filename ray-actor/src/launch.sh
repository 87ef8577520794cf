# Ray starts a C++ worker by `bash -c "exec .../cpp/default_worker FLAGS"`. Bash imports this text
# as a function named `exec`, which starts our program in that worker's place.
#
# Before this text, launch.rs sets ra_program (the driver's path), ra_shipped and ra_bridge (paths
# inside the package), ra_defaults and ra_variables. Ray expands upper-case variables in the text
# before bash sees it, so all of ours are lower-case.
unset -f exec
case $1 in */cpp/default_worker) ;; *) exec "$@" ;; esac

# Ray has added the package's folder to PYTHONPATH. The program gets the node's own value back.
ra_package= ra_path=
IFS=: read -ra ra_folders <<<"$(printenv PYTHONPATH)"
for ra_folder in "${ra_folders[@]}"; do
    if [ -f "$ra_folder/$ra_bridge" ]; then ra_package=$ra_folder; else ra_path+=:$ra_folder; fi
done
if [ -n "$ra_package" ]; then
    export RAY_ASCEND_SHIPPED_BRIDGE=$ra_package/$ra_bridge PYTHONPATH=${ra_path#:}
    [ -n "${ra_path#:}" ] || unset PYTHONPATH
    # An identical file at the driver's path is better, as it still finds the files beside it.
    if [ -f "$ra_package/$ra_shipped" ] && ! cmp -s "$ra_package/$ra_shipped" "$ra_program"; then
        ra_program=$ra_package/$ra_shipped
        # Ray 2.48 unpacks files without their modes.
        [ -x "$ra_program" ] || chmod +x "$ra_program"
    fi
fi

for ra_default in "${ra_defaults[@]}"; do
    printenv -- "${ra_default%%=*}" >/dev/null || ra_variables=("$ra_default" "${ra_variables[@]}")
done

# Ray restarts a failing worker for ever, so run Ray's own, which returns an error to the caller.
if [ ! -x "$ra_program" ]; then
    echo "there is no program $ra_program" >&2
    [ "$2" != --trial ] || exit 1
    exec "$@" "--ray_code_search_path=${1%/*}/lib/libray_api.so"
fi

# `env` takes a path with `=` in it for a variable, so `nice` starts the program.
exec env -- "${ra_variables[@]}" "$(command -v nice)" -n 0 "$ra_program" "$@"
