use ray_ascend_cluster::accelerators::Accelerator;
use ray_ascend_cluster::kuberay::ClusterOptions;
use testkit::assert_has;

use crate::assert_clean;

fn npus() -> ClusterOptions {
    ClusterOptions::new(Accelerator::Npu)
}

#[test]
fn a_generated_cluster_has_its_devices_and_shared_memory_and_no_finding() {
    let sized = npus().devices(8).workers(3).memory_gib(100).store_gib(50).name("no");
    let sized = sized.manifest().unwrap();
    let parts = ["huawei.com/Ascend910: \"8\"", "maxReplicas: 3", "name: \"no\"", "mode: token"];
    assert_has(&sized, &parts);
    assert_has(&sized, &["--shared_memory_size_mb=51200", "sizeLimit: 61440Mi", "memory: 100Gi"]);
    let dcus = ClusterOptions::new(Accelerator::Dcu).device_resource("hygon.com/dcunum");
    let dcus = dcus.manifest().unwrap();
    assert_has(&dcus, &["hygon.com/dcunum: \"1\"", "num-gpus: \"1\"", "/opt/hyhal"]);
    assert_clean(&sized);
    assert_clean(&dcus);
    assert_clean(&npus().device_resource("example.com/card").manifest().unwrap());
}

#[test]
fn values_that_kubernetes_would_refuse_are_errors() {
    for (options, expected) in [
        (npus().name("My_Cluster"), "My_Cluster"),
        (npus().namespace("a: b"), "namespace"),
        (npus().image("x\nhostNetwork: true"), "not an image"),
        (npus().device_resource("hygon.com/dcu"), "huawei.com/Ascend910"),
        (npus().devices(0), "at least 1"),
        (npus().store_gib(30), "80%"),
    ] {
        assert_has(&options.manifest().unwrap_err().to_string(), &[expected]);
    }
}
