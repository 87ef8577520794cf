use crate::check::findings;
use crate::support::{Ran, assert_has, program, run};

pub(crate) fn generate(options: &[&str]) -> Ran {
    run(program(&["kuberay", "generate"]).args(options), "")
}

#[test]
fn a_generated_cluster_has_its_devices_and_shared_memory_and_no_finding() {
    let sized = ["--devices=8", "--workers=3", "--memory-gib=100", "--store-gib=50", "--name=no"];
    let npus = generate(&sized).out;
    let parts = ["huawei.com/Ascend910: \"8\"", "maxReplicas: 3", "name: \"no\"", "mode: token"];
    assert_has(&npus, &parts);
    assert_has(&npus, &["--shared_memory_size_mb=51200", "sizeLimit: 61440Mi", "memory: 100Gi"]);
    let dcus = generate(&["--accelerator=DCU", "--device-resource=hygon.com/dcunum"]).out;
    assert_has(&dcus, &["hygon.com/dcunum: \"1\"", "num-gpus: \"1\"", "/opt/hyhal"]);
    assert_eq!(findings(&npus), []);
    assert_eq!(findings(&dcus), []);
}

#[test]
fn values_that_kubernetes_would_refuse_are_misuse() {
    for (option, expected) in [
        ("--name=My_Cluster", "My_Cluster"),
        ("--namespace=a: b", "namespace"),
        ("--image=x\nhostNetwork: true", "not an image"),
        ("--device-resource=hygon.com/dcu", "huawei.com/Ascend910"),
        ("--devices=0", "at least 1"),
        ("--store-gib=30", "80%"),
    ] {
        let ran = generate(&[option]);
        assert_eq!((ran.code, ran.out.as_str()), (2, ""), "{option}");
        assert_has(&ran.err, &[expected]);
    }
}
