//! What we print must mean the same to Ray's autoscaler, and to `ray start` through bash.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use ray_ascend_cluster::accelerators::{Accelerator, Inventory};
use ray_ascend_cluster::kuberay::ClusterOptions;
use serde_json::{Value, json};
use testkit::{PATIENCE, RayInstall, tree};

use crate::check::{BADLY_QUOTED, FAULTY, WELL_QUOTED, cluster};
use crate::{bash, findings, mend};

const ODD_NAME: &str = "a $(echo b) `c`;*";

/// The resources that `ray start` gives its raylet, when bash reads these flags.
fn started_with(flags: &str) -> Value {
    let arguments = bash(&format!("printf '%s\\n' --head --port=0 {flags}"));
    let node = RayInstall::pinned().start(None, &Vec::from_iter(arguments.lines()), &[]);

    let folder = node.folder().to_str().unwrap();
    let list = node.wait_until(PATIENCE, || {
        fs::read_dir("/proc").unwrap().flatten().find_map(|process| {
            let arguments = fs::read_to_string(process.path().join("cmdline")).ok()?;
            let mut ours = Some(&arguments).filter(|all| all.contains(folder))?.split('\0');
            ours.find_map(|flag| flag.strip_prefix("--static_resource_list=")).map(str::to_owned)
        })
    });
    let list = list.unwrap();
    let list = Vec::from_iter(list.split(','));
    let declared = list.chunks(2).filter(|pair| {
        !pair[0].starts_with("node:")
            && !["CPU", "memory", "object_store_memory"].contains(&pair[0])
    });
    Value::from_iter(declared.map(|pair| (pair[0], pair[1].parse::<f64>().unwrap() as u64)))
}

#[test]
fn ray_and_its_autoscaler_get_the_intended_resources() {
    let (npu, dcu) = (json!({"NPU": 1}), json!({"DCU": 2, "GPU": 2}));
    let racked = json!({"NPU": 1, "rack": 2});
    let odd = format!(r#"'{{"NPU": 1, "{ODD_NAME}": 2}}'"#);
    let mut cases = vec![
        (ClusterOptions::new(Accelerator::Npu).manifest().unwrap(), vec![json!({}), npu.clone()]),
        (
            ClusterOptions::new(Accelerator::Dcu).devices(2).manifest().unwrap(),
            vec![json!({}), dcu.clone()],
        ),
        (
            mend(FAULTY),
            vec![json!({}), npu.clone(), racked.clone(), npu.clone(), dcu.clone(), dcu.clone()],
        ),
        (mend(&cluster(r#"'{"NPU":1,"rack":2}'"#)), vec![racked]),
        (mend(&cluster(&odd)), vec![json!({"NPU": 1, ODD_NAME: 2})]),
    ];
    let values = BADLY_QUOTED.iter().map(|(value, _)| value).chain(&WELL_QUOTED);
    cases.extend(values.map(|value| (mend(&cluster(value)), vec![npu.clone()])));
    let (manifests, intended): (Vec<_>, Vec<_>) = cases.into_iter().unzip();

    // Ray's package is in `lib/python3.x/site-packages/ray` of its environment.
    let python = RayInstall::pinned().root().ancestors().nth(4).unwrap().join("bin/python3");
    let arguments = ["-c", include_str!("autoscaler.py"), &manifests.join("---\n")];
    let output = Command::new(python).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let groups = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let groups = groups.map(Result::unwrap);
    let groups = Vec::from_iter(groups);
    assert_eq!(
        Vec::from_iter(groups.iter().map(|group| group["resources"].clone())),
        intended.concat()
    );

    let flags_of =
        |group: &Value| (group["flags"].as_str().unwrap().to_owned(), group["resources"].clone());
    let mut flags = BTreeMap::from_iter(groups.iter().map(flags_of));
    flags.remove("");
    let cards = (128..130).flat_map(|n| {
        [format!("dev/dri/renderD{n}"), format!("sys/class/drm/renderD{n}/device/vendor=0x1d94")]
    });
    for (root, resources) in
        [(tree(["dev/davinci3"]), npu), (tree(cards.chain(["dev/kfd".into()])), dcu)]
    {
        flags.insert(Inventory::detect_in(root.path()).unwrap().ray_start_flags(), resources);
    }
    for (flags, resources) in flags {
        assert_eq!(started_with(&flags), resources, "{flags}");
    }
}

#[test]
fn a_quoting_has_a_finding_exactly_when_bash_or_the_autoscaler_breaks_on_it() {
    let quotes = ["", "'", "\"", "\\\"", "\\'"];
    let pairs = quotes.iter().flat_map(|first| quotes.map(|second| (*first, second)));
    let values = pairs.flat_map(|(open, close)| {
        quotes.into_iter().flat_map(move |q| {
            ["", " ", "\\ "].map(|gap| format!("{open}{{{q}NPU{q}:{gap}1,{q}b{q}:2}}{close}"))
        })
    });
    let values = Vec::from_iter(values);
    let manifests = Vec::from_iter(values.iter().map(|value| cluster(&json!(value).to_string())));
    let length = manifests[0].lines().count() + 1;
    let found = findings(manifests.join("---\n"));

    let intended = Some(json!({"NPU": 1, "b": 2}));
    for (index, value) in (0..).zip(&values) {
        let script = format!("printf '%s\\n' --resources={value}");
        let arguments = bash(&script);
        let started = arguments.strip_prefix("--resources=").map(serde_json::from_str);
        let scaled = serde_json::from_str(&value[1..value.len() - 1].replace('\\', ""));
        let works = started.and_then(Result::ok) == intended && scaled.ok() == intended;
        assert_eq!(found.iter().all(|(line, _)| line / length != index), works, "{value}");
    }
    let mended = mend(&manifests.join("---\n"));
    assert_eq!(mended.matches("NPU").count(), values.len());
}
