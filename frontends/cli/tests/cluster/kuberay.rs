//! The flags, output and exit codes of `kuberay`.

use std::fs;

use serde_json::Value;

use crate::support::{Ran, assert_has, program, run, tree};

fn head_with(parameter: &str) -> String {
    format!("kind: RayCluster\nspec:\n  headGroupSpec:\n    rayStartParams:\n      {parameter}\n")
}

fn check(flags: &[&str], manifest: &str) -> Ran {
    run(program(&["kuberay", "check", "-"]).args(flags), manifest)
}

#[test]
fn a_file_is_named_in_its_findings_and_never_changed() {
    let folder = tree([format!("a.yaml={}", head_with("port: 1"))]);
    let check_file = |arguments: &[&str]| {
        run(program(&["kuberay", "check"]).args(arguments).current_dir(folder.path()), "")
    };
    let ran = check_file(&["a.yaml"]);
    assert_eq!(ran.code, 1);
    assert_has(&ran.out, &["a.yaml:5: Kubernetes wants a string"]);
    let ran = check_file(&["a.yaml", "--fix"]);
    assert_eq!((ran.code, ran.out), (0, head_with("port: \"1\"")));
    assert_eq!(fs::read_to_string(folder.path().join("a.yaml")).unwrap(), head_with("port: 1"));
    assert_has(&check_file(&["b.yaml"]).err, &["b.yaml", "No such file"]);
}

#[test]
fn the_exit_code_tells_whether_a_finding_is_left() {
    let ran = check(&["--json"], &head_with("port: '1'"));
    assert_eq!((ran.code, ran.out.as_str()), (0, "[]\n"));

    let unfixable = head_with("memory: 8Gi");
    let ran = check(&["--json"], &unfixable);
    let finding = &serde_json::from_str::<Value>(&ran.out).unwrap()[0];
    assert_eq!((ran.code, &finding["line"], &finding["fixable"]), (1, &5.into(), &false.into()));
    let ran = check(&["--fix"], &unfixable);
    assert_eq!((ran.code, ran.out), (1, unfixable));
    assert_has(&ran.err, &["<stdin>:5: not fixed", finding["message"].as_str().unwrap(), "0 of 1"]);

    let ran = check(&["--fix"], "a: b: c\n");
    assert_eq!((ran.code, ran.out.as_str()), (1, ""));
    assert_has(&ran.err, &["<stdin>", "line 1, column 5"]);
}

#[test]
fn each_flag_of_generate_reaches_the_manifest_and_a_bad_value_is_misuse() {
    let (flags, parts): (Vec<_>, Vec<_>) = [
        ("--accelerator=DCU", "/opt/hyhal"),
        ("--name=a", "name: \"a\""),
        ("--namespace=b", "namespace: \"b\""),
        ("--image=c:1", "image: \"c:1\""),
        ("--workers=3", "maxReplicas: 3"),
        ("--devices=4", "num-gpus: \"4\""),
        ("--device-resource=hygon.com/dcunum", "hygon.com/dcunum: \"4\""),
        ("--cpus=5", "cpu: \"5\""),
        ("--memory-gib=100", "memory: 100Gi"),
        ("--store-gib=50", "--shared_memory_size_mb=51200"),
    ]
    .into_iter()
    .unzip();
    assert_has(&run(program(&["kuberay", "generate"]).args(flags), "").out, &parts);

    let ran = run(&mut program(&["kuberay", "generate", "--devices=0"]), "");
    assert_eq!((ran.code, ran.out.as_str()), (2, ""));
    assert_has(&ran.err, &["at least 1"]);
}
