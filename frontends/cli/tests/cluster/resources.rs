//! What `resources` prints.

use crate::support::{assert_has, program, run, tree};

const DCU: [&str; 3] =
    ["dev/kfd", "dev/dri/renderD128", "sys/class/drm/renderD128/device/vendor=0x1d94"];

#[test]
fn the_text_has_the_flags_and_the_settings_of_ray_train() {
    let npus = [r#"--resources='{"NPU": 2}'"#, r#"backend="hccl""#, "use_gpu=False"];
    for (files, expected) in [
        (&["dev/davinci2", "dev/davinci5"][..], &npus[..]),
        (&DCU, &["--num-gpus=1", r#"backend="nccl""#, "use_gpu=True"]),
        (&[], &["CPU transport works"]),
    ] {
        let root = tree(files);
        assert_has(&run(program(&["resources", "--sysroot"]).arg(root.path()), "").out, expected);
    }
}

#[test]
fn with_json_notes_and_errors_stay_out_of_standard_output() {
    let root = tree(["dev/davinci0", DCU[1], DCU[2]]);
    let mut command = program(&["resources", "--json", "--sysroot"]);
    let ran = run(command.arg(root.path()), "");
    assert_eq!((ran.code, ran.out.as_str()), (0, "{\"NPU\": 1}\n"));
    assert_has(&ran.err, &["note: ", "/dev/kfd"]);

    let ran = run(command.env("ASCEND_RT_VISIBLE_DEVICES", "1,0"), "");
    assert_eq!((ran.code, ran.out.as_str()), (1, ""));
    assert_has(&ran.err, &["ascending"]);
}
